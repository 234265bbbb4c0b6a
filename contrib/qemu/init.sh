#!/bin/busybox sh
# The first process of boot.sh's guest. It does the little of systemd's and udev's work that
# Sector needs, runs the command, and powers off.
set -eu

if [ "${1-}" = run ]; then
    port=$(echo /dev/vport*p1)
    mkfifo -m 666 /run/output
    cat /run/output >"$port" &
    status=0
    bash /run/command </dev/null >/run/output 2>&1 || status=$?
    # A process that the command left running may hold the pipe open.
    timeout 5 tail --pid=$! --sleep-interval=0.1 -f /dev/null || true
    echo $status >"${port%1}2"
    exec busybox poweroff -nf
fi

/bin/busybox --install -s /bin
mkdir -p /dev /host /disk /new
mount -t devtmpfs devtmpfs /dev
while read -r module; do
    insmod "/modules/$module" || true # some are for processors of another kind
done </modules/order
date -s "@$(cat /time)" >/dev/null
hostname localhost
ip link set lo up

mount -t 9p -o ro,version=9p2000.L,cache=loose,msize=512000,noxattr host /host
mount -t ext4 -o noinit_itable /dev/vda /disk
mkdir /disk/changes /disk/work
mkdir -m 1777 /disk/tmp
mount -t overlay -o lowerdir=/host,upperdir=/disk/changes,workdir=/disk/work overlay /new

# The new /tmp would hide a checkout that is kept there.
folder=$(cat /folder)
case $folder in /tmp/*) mkdir -p "/disk$folder" && mount --bind "/new$folder" "/disk$folder" ;; esac
mount --rbind /disk/tmp /new/tmp
mkdir -p /new/usr/lib/modules
mount --bind "/host$(cat /modules/source)" /new/usr/lib/modules
mount -t proc proc /new/proc
mount -t sysfs sysfs /new/sys
mount -t cgroup2 cgroup2 /new/sys/fs/cgroup
mount -t fusectl fusectl /new/sys/fs/fuse/connections
mount -t tmpfs -o mode=755 tmpfs /new/run

mkdir /dev/pts /dev/shm
mount -t devpts devpts /dev/pts
mount -t tmpfs tmpfs /dev/shm
ln -s /proc/self/fd /dev/fd
ln -s fd/0 /dev/stdin
ln -s fd/1 /dev/stdout
ln -s fd/2 /dev/stderr
chmod 666 /dev/fuse
mount --move /dev /new/dev

cp /init /command /new/run
export PATH=/usr/sbin:/usr/bin
exec /bin/switch_root /new /bin/bash /run/init run
