//! Every program that xtask provides, and where it comes from. A new program is a new row.

use super::release::Release;
use super::source::Source;

const KUBERNETES: &str = "1.34.3";

/// Each needs everything that those before it need.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub enum Purpose {
    Demo,
    Tests,
    /// The tests that run real pods.
    Node,
}

#[derive(Clone, Copy)]
pub enum Kind {
    /// One program, provided as `bin/<name>`.
    Program(&'static str),
    /// A server and its clients, provided in `etcd/<version>/`.
    Etcd,
}

pub struct Tool {
    pub kind: Kind,
    pub purpose: Purpose,
    /// The first one that this machine can use is taken.
    pub sources: &'static [Source],
}

impl Tool {
    pub fn program(&self) -> &'static str {
        match self.kind {
            Kind::Program(name) => name,
            Kind::Etcd => "etcd",
        }
    }
}

const KUBERNETES_SERVER: Source =
    Source::Conda { package: "kubernetes-server", version: KUBERNETES };

const KUBERNETES_NODE: Source = Source::Conda { package: "kubernetes-node", version: KUBERNETES };

const fn kubernetes_release(program: &'static str) -> Source {
    Source::Release(Release::Kubernetes { program, version: KUBERNETES })
}

const fn debian_etcd(suite: &'static str) -> Source {
    Source::Debian { suite, packages: &["etcd-server", "etcd-client"] }
}

const fn etcd_release(version: &'static str) -> Source {
    Source::Release(Release::Archive {
        name: "etcd",
        version,
        location: "github.com/etcd-io/etcd/releases/download/v{version}",
        archive: "etcd-v{version}-linux-{arch}.tar.gz",
        checksums: "SHA256SUMS",
    })
}

pub const TOOLS: &[Tool] = &[
    Tool {
        kind: Kind::Program("kube-apiserver"),
        purpose: Purpose::Demo,
        sources: &[KUBERNETES_SERVER, kubernetes_release("kube-apiserver")],
    },
    Tool {
        kind: Kind::Program("kube-controller-manager"),
        purpose: Purpose::Demo,
        sources: &[KUBERNETES_SERVER, kubernetes_release("kube-controller-manager")],
    },
    Tool {
        kind: Kind::Program("kubectl"),
        purpose: Purpose::Demo,
        sources: &[
            Source::Conda { package: "kubernetes-client", version: KUBERNETES },
            kubernetes_release("kubectl"),
        ],
    },
    Tool {
        kind: Kind::Etcd,
        purpose: Purpose::Demo,
        sources: &[debian_etcd("forky"), etcd_release("3.5.30")],
    },
    Tool {
        kind: Kind::Etcd,
        purpose: Purpose::Tests,
        sources: &[debian_etcd("trixie"), etcd_release("3.5.16")],
    },
    Tool {
        kind: Kind::Etcd,
        purpose: Purpose::Tests,
        sources: &[debian_etcd("bookworm"), etcd_release("3.4.23")],
    },
    Tool {
        kind: Kind::Program("kube-scheduler"),
        purpose: Purpose::Node,
        sources: &[KUBERNETES_SERVER, kubernetes_release("kube-scheduler")],
    },
    Tool {
        kind: Kind::Program("kubelet"),
        purpose: Purpose::Node,
        sources: &[KUBERNETES_NODE, kubernetes_release("kubelet")],
    },
    Tool {
        kind: Kind::Program("kube-proxy"),
        purpose: Purpose::Node,
        sources: &[KUBERNETES_NODE, kubernetes_release("kube-proxy")],
    },
    Tool {
        kind: Kind::Program("coredns"),
        purpose: Purpose::Node,
        sources: &[
            Source::Conda { package: "coredns", version: "1.8.4" },
            Source::Release(Release::Archive {
                name: "coredns",
                version: "1.8.4",
                location: "github.com/coredns/coredns/releases/download/v{version}",
                archive: "coredns_{version}_linux_{arch}.tgz",
                checksums: "coredns_{version}_linux_{arch}.tgz.sha256",
            }),
        ],
    },
];

/// Each etcd series that the tests cover, with how many of its versions they need.
pub const TESTED_ETCD: &[(&str, usize)] = &[("3.4", 1), ("3.5", 2)];
