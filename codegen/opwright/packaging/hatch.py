"""The plugin that `[tool.hatch.build.targets.wheel.hooks.opwright]` turns on."""

import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface
from hatchling.plugin import hookimpl

from opwright.packaging.pins import pins
from opwright.packaging.staging import files_under, reporting_errors, stage_editable, stage_wheel
from opwright.project import open_project


class OpwrightHook(BuildHookInterface):  # type: ignore[type-arg]
    PLUGIN_NAME = "opwright"

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if self.target_name != "wheel":
            return
        # It goes with this object, once the wheel is written or the build has failed.
        self._scratch = tempfile.TemporaryDirectory(prefix="opwright-wheel-")
        site, is_editable = Path(self._scratch.name), version == "editable"
        with reporting_errors():
            project = open_project(self.root)
            (stage_editable if is_editable else stage_wheel)(project, site)
            if not is_editable and self.metadata.name != "opwright":
                build_data["dependencies"].extend(pins(project))
        # Left to guess, hatchling takes `generated/` for a namespace package.
        selection, own = self.build_config, ("include", "only-include", "packages")
        if {*selection.target_config, *selection.build_config}.isdisjoint(own):
            with suppress(ValueError):  # it has no guess
                if [Path(self.root, each) for each in selection.packages] == [project.out]:
                    selection.set_exclude_all()
        staged = {str(path): str(path.relative_to(site)) for path in files_under(site)}
        build_data["force_include"].update(staged)
        if project.settings.wheel.prebuilt and not is_editable:
            build_data.update(pure_python=False, infer_tag=True)


@hookimpl
def hatch_register_build_hook() -> type[OpwrightHook]:
    return OpwrightHook
