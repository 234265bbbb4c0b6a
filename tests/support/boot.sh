#!/bin/bash
# boot.sh FOLDER NAME: becomes systemd, as the first process of a host of its own.
#
# Run it in new mount, PID, UTS, IPC and cgroup namespaces. The host sees this machine's files
# through an overlay, so its changes end with it. It knows none of this machine's units, and
# cannot write the kernel's settings.
set -euo pipefail
folder=$1 name=$2 root=$1/root
shift 2
mkdir "$root"
mount -t tmpfs tmpfs "$root"
mkdir "$root"/{changes,work,merged}
mount -t overlay overlay -o "lowerdir=/,upperdir=$root/changes,workdir=$root/work" "$root/merged"
cd "$root/merged"

for place in dev run tmp var/log; do mount -t tmpfs -o mode=755 tmpfs $place; done
chmod 1777 tmp
for device in null zero full random urandom tty fuse; do
    touch dev/$device
    mount --bind /dev/$device dev/$device
done
mkdir dev/pts dev/shm
mount -t devpts -o newinstance devpts dev/pts
ln -s pts/ptmx dev/ptmx
mount -t proc proc proc
mount --bind -o ro proc/sys proc/sys
mount -t sysfs -o ro sysfs sys
mount -t cgroup2 cgroup2 sys/fs/cgroup
while (($#)); do  # the remaining arguments are pairs: a folder, and where the host sees it
    mkdir -p "./$2"
    mount --bind "$1" "./$2"
    shift 2
done

# From here on, not even an absolute link leads out of the overlay.
mkdir old
pivot_root . old
umount -l /old
cd /
rm -rf etc/fstab etc/machine-id etc/hostname etc/sector etc/systemd/system var/lib/sector{,-local}
rm -rf usr/local/lib/systemd root/.config/sector
mkdir -p etc/systemd/system run/units run/generators
ln -s /lib/systemd/system-generators/systemd-fstab-generator run/generators
cp -r lib/systemd/system/{systemd-journald{.service,.socket},{shutdown,umount,final,exit}.target} run/units
cp lib/systemd/system/systemd-exit.service run/units
for target in sysinit basic network-online; do echo '[Unit]' >run/units/$target.target; done
printf '[Unit]\nWants=systemd-journald.service\n' >run/units/multi-user.target
printf '[Journal]\nReadKMsg=no\nAudit=\nStorage=volatile\n' >etc/systemd/journald.conf
hostname "$name"

exec env -i container=test SYSTEMD_GENERATOR_PATH=/run/generators \
    SYSTEMD_UNIT_PATH=/etc/systemd/system:/usr/local/lib/systemd/system:/run/systemd/generator:/run/units \
    /lib/systemd/systemd --unit=multi-user.target --log-target=journal
