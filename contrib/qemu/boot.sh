#!/usr/bin/env bash
# boot.sh COMMAND…: runs a command as root on Debian 12's kernel, and exits with its status.
#
# The guest sees this machine's files through an overlay, so its changes end with it. It has an
# empty /tmp on ext4, and no network but its own loopback. KERNEL_DEB may name the package of
# another of Debian's kernels.
set -euo pipefail
here=$(dirname "$(readlink -f "$0")")
architecture=$(dpkg --print-architecture)
cache=${XDG_CACHE_HOME:-$HOME/.cache}/sector-qemu
kernel=$cache/$(basename "${KERNEL_DEB:-bookworm-$architecture}" .deb)
PATH=$PATH:/usr/sbin:/sbin

fail() {
    echo "contrib/run qemu: $*" >&2
    exit 1
}

# Asks this machine's mirrors for Debian 12, with lists of its own, and installs nothing.
fetch_kernel() {
    local apt=$work/apt package
    mkdir -p "$apt"/{lists/partial,cache}
    apt-get indextargets --format '$(REPO_URI) $(CODENAME)' 'Origin: Debian' |
        sed -nE 's/^(\S+) [a-z]+(-security)?$/\1 bookworm\2 main/p' | sort -u |
        sed 's|^|deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] |' >"$apt/sources.list"
    [[ -s $apt/sources.list ]] || fail "apt knows no mirror of Debian: run apt-get update, on Debian 12 or 13"
    local options=(
        -o "Dir::Etc::SourceList=$apt/sources.list" -o Dir::Etc::SourceParts=-
        -o "Dir::State::Lists=$apt/lists" -o Dir::State::status=/dev/null -o "Dir::Cache=$apt/cache"
        -o "APT::Sandbox::User=$(id -un)" -o Acquire::Languages=none
    )
    apt-get "${options[@]}" -qq --error-on=any update
    package=$(apt-cache "${options[@]}" depends "linux-image-$architecture" | awk '/Depends/ {print $2}')
    echo "Fetching $package into $kernel" >&2
    (cd "$apt" && apt-get "${options[@]}" -qq download "$package")
    KERNEL_DEB=$(echo "$apt"/*.deb)
}

unpack_kernel() {
    dpkg-deb --extract "$KERNEL_DEB" "$work/kernel"
    [[ -d $work/kernel/lib ]] || ln -s usr/lib "$work/kernel/lib"
    depmod --basedir "$work/kernel" "$(ls "$work/kernel/lib/modules")"
    mv "$work/kernel" "$kernel"
}

# The guest's first files: init.sh, the drivers that reach the rest, and the command.
make_initramfs() {
    local root=$work/initramfs module
    mkdir -p "$root"/{bin,modules}
    cp /bin/busybox "$root/bin"
    cp "$here/init.sh" "$root/init"
    modprobe --dirname "$kernel" --set-version "$(ls "$kernel/lib/modules")" --show-depends --all \
        virtio_pci virtio_blk virtio_console virtio_rng 9pnet_virtio 9p crc32c_generic ext4 overlay fuse |
        awk '$1 == "insmod" && !seen[$2]++ {sub(/^insmod /, ""); sub(/ $/, ""); print}' |
        while read -r module; do
            cp "$module" "$root/modules"
            basename "$module" >>"$root/modules/order"
        done
    printf %s "$kernel/lib/modules" >"$root/modules/source"
    printf %s "$PWD" >"$root/folder"
    date +%s >"$root/time"
    {
        printf 'cd %q || exit\n' "$PWD"
        printf '%q ' exec env -i HOME=/root LANG=C.UTF-8 "PATH=$PATH" "$@"
    } >"$root/command"
    (cd "$root" && find . | busybox cpio -o -H newc -R 0:0 2>/dev/null) >"$work/initramfs.cpio"
}

case $architecture in
amd64) qemu=(qemu-system-x86_64 -machine q35) emulated=Westmere console=ttyS0 ;;
# A processor without pointer authentication, which is very slow to emulate.
arm64) qemu=(qemu-system-aarch64 -machine virt,gic-version=max) emulated=cortex-a72 console=ttyAMA0 ;;
*) fail "this needs an x86-64 or arm64 machine, not $architecture" ;;
esac
if [[ -r /dev/kvm && -w /dev/kvm ]]; then
    qemu+=(-accel kvm -cpu host -smp 2)
else
    # The guest's clock counts instructions, so a slow or busy machine trips none of its timeouts.
    qemu+=(-accel tcg -cpu "$emulated" -smp 1 -icount shift=0)
fi

mkdir -p "$cache"
work=$(mktemp -d "$cache/boot-XXXXXX")
trap 'rm -rf "$work"' EXIT
{
    flock 9
    [[ -d $kernel || ${KERNEL_DEB-} ]] || fetch_kernel
    [[ -d $kernel ]] || unpack_kernel
} 9>"$cache/lock"
make_initramfs "$@"
truncate --size 32G "$work/disk"
mkfs.ext4 -q -O ^has_journal -E lazy_itable_init=1,nodiscard "$work/disk"

exec 3> >(cat) # QEMU opens its output by name, which is safe only with a pipe
relay=$!
(cd "$work" && exec "${qemu[@]}" -m 2560 -nodefaults -no-user-config -display none -nic none -no-reboot \
    -kernel "$kernel"/boot/vmlinuz-* -initrd initramfs.cpio \
    -append "console=$console panic=-1 quiet mitigations=off cryptomgr.notests init_on_alloc=0" \
    -serial file:console -device virtio-rng-pci -drive file=disk,format=raw,if=virtio,cache=unsafe \
    -virtfs local,path=/,mount_tag=host,security_model=none,readonly=on,multidevs=remap \
    -device virtio-serial-pci \
    -chardev file,id=output,path=/dev/stdout -device virtserialport,chardev=output,nr=1 \
    -chardev file,id=status,path=status -device virtserialport,chardev=status,nr=2) >&3 &
guest=$!
trap 'kill "$guest" 2>/dev/null; exit 130' INT TERM HUP
wait "$guest"
exec 3>&-
wait "$relay"

if [[ ! -s $work/status ]]; then
    tail -n 40 "$work/console" >&2
    fail "the guest stopped before the command ended. Its console's last lines are above"
fi
exit "$(<"$work/status")"
