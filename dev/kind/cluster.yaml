# `cargo xtask dev-up` makes this cluster.
apiVersion: kind.x-k8s.io/v1alpha4
kind: Cluster
containerdConfigPatches:
  - |
    [plugins."io.containerd.grpc.v1.cri".registry]
    config_path = "/etc/containerd/certs.d"
nodes:
  - role: control-plane
    # For `cargo xtask test --kind`.
    extraMounts: [{hostPath: ., containerPath: /checkout, readOnly: true}]
