FROM mambaorg/micromamba:2.3.2 AS micromamba

FROM rust:1.95.0-bookworm

# The tests' S3 server comes only from conda-forge.
COPY --from=micromamba /bin/micromamba /usr/local/bin/micromamba
# With micromamba, xtask would build from Go's sources what it can download here.
ENV XTASK_SOURCES=conda,debian,pypi,release

RUN rustup component add clippy rust-src rustfmt

# protoc, and what the tests and the test node need.
RUN apt-get update && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends \
      buildah busybox-static conntrack containernetworking-plugins easy-rsa golang-cfssl iproute2 iptables \
      libprotobuf-dev mkcert musl-tools nftables patroni postgresql protobuf-compiler python3-etcd python3-idna python3-pip && \
    rm -rf /var/lib/apt/lists/*

ARG CRANE=0.21.6
ARG HELM=4.2.0
ARG K9S=0.50.18
ARG KIND=0.31.0
ARG KUBECTL=1.34.3
ARG TILT=0.36.3
SHELL ["/bin/bash", "-euo", "pipefail", "-c"]
WORKDIR /usr/local/bin
RUN arch=$(dpkg --print-architecture); machine=${arch/amd64/x86_64}; \
    get() { curl --fail --silent --show-error --location "https://$1"; }; \
    release() { get "github.com/$1/releases/download/v$2/$3"; }; \
    unpack() { tar -xz --no-same-owner "$@"; }; \
    get "dl.k8s.io/release/v$KUBECTL/bin/linux/$arch/kubectl" >kubectl; \
    get "get.helm.sh/helm-v$HELM-linux-$arch.tar.gz" | unpack --strip-components=1 "linux-$arch/helm"; \
    release kubernetes-sigs/kind "$KIND" "kind-linux-$arch" >kind; \
    release derailed/k9s "$K9S" "k9s_Linux_$arch.tar.gz" | unpack k9s; \
    release tilt-dev/tilt "$TILT" "tilt.$TILT.linux.$machine.tar.gz" | unpack tilt; \
    release google/go-containerregistry "$CRANE" "go-containerregistry_Linux_$machine.tar.gz" | unpack crane; \
    chmod +x kind kubectl
WORKDIR /
