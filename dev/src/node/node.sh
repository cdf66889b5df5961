#!/bin/sh
# Runs PROGRAM in namespaces and cgroups of its own, and removes them and FOLDER once it ends.
#   usage: node.sh supervise FOLDER PROGRAM [ARG...]
# Each stage starts the next. FOLDER/cgroups lists the cgroups to make, one for each hierarchy.
set -eu
stage=$1 folder=$2
shift 2

remove_cgroups() {
  while read -r cgroup; do
    [ ! -d "$cgroup" ] || find "$cgroup" -depth -type d -exec rmdir {} + || return
  done <"$folder/cgroups"
}

case $stage in
supervise)
  # A handler, since children would inherit an ignored signal.
  trap : HUP INT TERM
  sh "$0" join "$folder" "$@" || true
  # A cgroup stays busy for a moment after its last process has died.
  for _ in $(seq 100); do
    remove_cgroups && break
    sleep 0.1
  done
  rm -rf "$folder"
  ;;

join)
  echo $$ >"$folder/pid"
  while read -r cgroup; do
    mkdir "$cgroup"
    # In version 1, a new cpuset has no cores and no memory.
    if [ -e "$cgroup/tasks" ] && [ -e "$cgroup/cpuset.cpus" ]; then
      cat "$cgroup/../cpuset.cpus" >"$cgroup/cpuset.cpus"
      cat "$cgroup/../cpuset.mems" >"$cgroup/cpuset.mems"
    fi
    echo $$ >"$cgroup/cgroup.procs"
  done <"$folder/cgroups"
  exec unshare --cgroup sh "$0" delegate "$folder" "$@"
  ;;

delegate)
  # In version 2, only a cgroup without processes can hand its controllers to containers.
  while read -r cgroup; do
    [ -e "$cgroup/cgroup.controllers" ] || continue
    mkdir "$cgroup/servers"
    echo $$ >"$cgroup/servers/cgroup.procs"
    sed 's/[^ ][^ ]*/+&/g' "$cgroup/cgroup.controllers" >"$cgroup/cgroup.subtree_control"
  done <"$folder/cgroups"
  # As on a real node, pods together outweigh its servers. Starved, etcd members hold elections.
  while read -r cgroup; do
    for weight in cpu.shares=10240 cpu.weight=1000; do
      [ -e "$cgroup/${weight%=*}" ] || continue
      mkdir "$cgroup/k8s.io"
      echo "${weight#*=}" >"$cgroup/k8s.io/${weight%=*}"
    done
  done <"$folder/cgroups"
  exec unshare --net --uts --ipc --mount --pid --fork --kill-child --mount-proc \
    sh "$0" init "$folder" "$@"
  ;;

init)
  # Mounted anew, each hierarchy starts at this node's own cgroup.
  grep -E '^[^ ]+ [^ ]+ cgroup2? ' /proc/mounts | sed 's/,release_agent=[^ ,]*//' >"$folder/mounts"
  while read -r _ path type options _; do
    umount --lazy "$path"
    mount -t "$type" -o "$options" "$type" "$path"
  done <"$folder/mounts"

  # The kubelet and containerd write to these places, whatever they are told.
  mount -t tmpfs -o mode=755 tmpfs /run
  mount -t tmpfs -o mode=755 tmpfs /var/log
  for path in /etc /var/lib; do
    changes=/run/overlay$path
    mkdir -p "$changes/upper" "$changes/work"
    mount -t overlay -o "lowerdir=$path,upperdir=$changes/upper,workdir=$changes/work" overlay "$path"
  done
  mkdir -p "$folder/kubelet" /var/lib/kubelet
  mount --bind "$folder/kubelet" /var/lib/kubelet

  # The kubelet rewrites settings of the whole machine, unless it finds these values.
  for setting in vm/overcommit_memory=1 vm/panic_on_oom=0 kernel/panic=10 kernel/panic_on_oops=1 \
    kernel/keys/root_maxkeys=1000000 kernel/keys/root_maxbytes=25000000; do
    stand_in=$(mktemp -p /run)
    echo "${setting#*=}" >"$stand_in"
    [ ! -e "/proc/sys/${setting%=*}" ] || mount --bind "$stand_in" "/proc/sys/${setting%=*}"
  done
  mount --make-rshared /

  # No `exec`: as process 1, this shell collects the orphans.
  "$@"
  ;;
esac
