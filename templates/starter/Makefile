PYTHON ?= python3

.PHONY: generate test wheel prebuilt-wheel

generate:
	$(PYTHON) -m opwright generate
	$(PYTHON) -m opwright schema

test:
	$(PYTHON) -m pytest

wheel:
	$(PYTHON) -m opwright wheel

prebuilt-wheel:
	$(PYTHON) -m opwright wheel --prebuilt
