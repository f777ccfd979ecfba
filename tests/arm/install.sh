#!/usr/bin/env bash
# Puts Debian's Python and a torch for 64-bit Arm into a folder, whose `python` runs under qemu.
# It needs Debian's qemu-user and g++-aarch64-linux-gnu, and changes nothing outside that folder.
set -euo pipefail
python=$1 torch=$2 folder=$(realpath -m "$3")
root=$folder/root

for tool in qemu-aarch64 aarch64-linux-gnu-g++; do
  command -v $tool > /dev/null || { echo "install qemu-user and g++-aarch64-linux-gnu" >&2; exit 1; }
done

mkdir -p "$folder"/apt/{lists,archives}/partial "$root"
apt=(apt-get -qq -o APT::Architecture=arm64 -o APT::Architectures=arm64 -o Debug::NoLocking=1
  -o APT::Sandbox::User="$(id -un)" -o Dir::State="$folder/apt" -o Dir::State::status=/dev/null
  -o Dir::Cache="$folder/apt" -o Dir::Etc::Parts=/dev/null)
"${apt[@]}" update
"${apt[@]}" install --download-only --no-install-recommends -y python3 libpython3-dev libstdc++6
for package in "$folder"/apt/archives/*.deb; do
  dpkg --extract "$package" "$root"
done

version=$(readlink "$root/usr/bin/python3")
"$python" -m pip install --quiet --upgrade --only-binary=:all: \
  --platform manylinux_2_28_aarch64 --platform manylinux_2_27_aarch64 \
  --platform manylinux_2_25_aarch64 --platform manylinux_2_18_aarch64 \
  --platform manylinux2014_aarch64 --python-version "${version#python}" \
  --target "$root/usr/lib/python3/dist-packages" \
  "torch==$torch" expecttest hypothesis Jinja2 numpy pytest pytest-timeout pytest-xdist PyYAML

# torch's libraries read these files as they load, and crash on those of an x86 processor. qemu
# looks for a file in the root first. They describe a Graviton2.
mkdir -p "$root/proc"
for ((core = 0; core < $(nproc --all); ++core)); do
  registers=$root/sys/devices/system/cpu/cpu$core/regs/identification
  mkdir -p "$registers"
  echo 0x00000000414fd0c1 > "$registers/midr_el1"
  printf '%s\t: %s\n' processor $core Features "fp asimd" "CPU implementer" 0x41 \
    "CPU architecture" 8 "CPU variant" 0x4 "CPU part" 0xd0c "CPU revision" 1
  echo
done > "$root/proc/cpuinfo"

# The compiler and ninja are this machine's own programs, so only the tests themselves are emulated.
cat > "$folder/c++" <<END
#!/bin/sh
for flag; do  # Inductor asks for this machine's processor
  shift
  [ "\$flag" = -march=native ] || set -- "\$@" "\$flag"
done
exec aarch64-linux-gnu-g++ -idirafter "$root/usr/include" "\$@"
END
cat > "$folder/python" <<END
#!/bin/sh
export PYTHONHOME="$root/usr" CXX="$folder/c++" PATH="$(dirname "$(realpath -s "$python")"):\$PATH"
exec qemu-aarch64 -cpu neoverse-n1 -L "$root" -0 "\$0" "$root/usr/bin/python3" "\$@"
END
chmod +x "$folder/c++" "$folder/python"
