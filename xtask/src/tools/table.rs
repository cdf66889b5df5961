//! Every program that xtask provides, and where it comes from. A new program is a new row.

use super::go::Module;
use super::release::Release;
use super::source::Source;

const KUBERNETES: &str = "1.34.3";
/// The oldest series that the chart allows.
const OLDEST_KUBERNETES: &str = "1.30.3";
const NEWEST_KUBERNETES: &str = "1.37.2";
const ETCD_3_6: &str = "3.6.18";
const ETCD_3_7: &str = "3.7.5";
const PATRONI: &str = "4.1.6";
const PORCUPINE: &str = "1.3.1";
const CERT_MANAGER: &str = "1.21.3";
const HELM_3: &str = "3.19.0";
const HELM_4: &str = "4.2.0";
const PROMETHEUS: &str = "2.42.0";
const SEAWEEDFS: &str = "4.18";
const COREDNS: &str = "1.8.4";
const TILT: &str = "0.36.3";
const CRANE: &str = "0.21.6";
const CARGO_DENY: &str = "0.19.0";
const ACTIONLINT: &str = "1.7.12";

#[derive(Clone, Copy, PartialEq)]
pub enum Purpose {
    Demo,
    Chart,
    Tests,
    /// The tests, with those that need system packages.
    Clients,
    /// All tests, with those that run real pods.
    Node,
    Lint,
}

impl Purpose {
    /// Whether this needs everything that `other` needs.
    pub fn includes(self, other: Self) -> bool {
        match self {
            Self::Node => other != Self::Lint,
            Self::Clients => !matches!(other, Self::Node | Self::Lint),
            Self::Tests => matches!(other, Self::Demo | Self::Chart | Self::Tests),
            Self::Demo | Self::Chart | Self::Lint => other == self,
        }
    }
}

#[derive(Clone, Copy)]
pub enum Kind {
    /// One program, provided as `bin/<name>`.
    Program(&'static str),
    /// A second version of `program`, provided as `bin/<name>`.
    Renamed { program: &'static str, name: &'static str },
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
    /// Its file name in a source.
    pub fn program(&self) -> &'static str {
        match self.kind {
            Kind::Program(program) | Kind::Renamed { program, .. } => program,
            Kind::Etcd => "etcd",
        }
    }

    /// Whether a machine without micromamba has no way to fetch it.
    pub fn is_only_on_conda(&self) -> bool {
        self.sources.iter().all(|source| matches!(source, Source::Conda { .. } | Source::Go(_)))
    }

    /// Its name in `bin/`, if it goes there.
    pub fn name(&self) -> Option<&'static str> {
        match self.kind {
            Kind::Program(name) | Kind::Renamed { name, .. } => Some(name),
            Kind::Etcd => None,
        }
    }
}

const KUBERNETES_SERVER: Source =
    Source::Conda { package: "kubernetes-server", version: KUBERNETES };

const KUBERNETES_NODE: Source = Source::Conda { package: "kubernetes-node", version: KUBERNETES };

const fn kubernetes_release(program: &'static str) -> Source {
    Source::Release(Release::Kubernetes { program, version: KUBERNETES })
}

const fn kube_apiserver_release(version: &'static str) -> Source {
    Source::Release(Release::Kubernetes { program: "kube-apiserver", version })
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

const fn helm(version: &'static str) -> [Source; 2] {
    [
        Source::Conda { package: "kubernetes-helm", version },
        Source::Release(Release::Archive {
            name: "helm",
            version,
            location: "get.helm.sh",
            archive: "helm-v{version}-linux-{arch}.tar.gz",
            checksums: "helm-v{version}-linux-{arch}.tar.gz.sha256sum",
        }),
    ]
}

const PROMETHEUS_SOURCES: &[Source] = &[
    Source::Debian { suite: "bookworm", packages: &["prometheus"] },
    Source::Release(Release::Archive {
        name: "prometheus",
        version: PROMETHEUS,
        location: "github.com/prometheus/prometheus/releases/download/v{version}",
        archive: "prometheus-{version}.linux-{arch}.tar.gz",
        checksums: "sha256sums.txt",
    }),
];

/// Fetched only when a tool has to be built.
pub const GO: Tool = Tool {
    kind: Kind::Program("go"),
    purpose: Purpose::Demo,
    sources: &[Source::Conda { package: "go-nocgo", version: "1.26.3" }],
};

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
        sources: &[Source::Go(Module::Etcd { version: ETCD_3_6 }), etcd_release(ETCD_3_6)],
    },
    Tool {
        kind: Kind::Etcd,
        purpose: Purpose::Tests,
        sources: &[Source::Go(Module::Etcd { version: ETCD_3_7 }), etcd_release(ETCD_3_7)],
    },
    Tool {
        kind: Kind::Etcd,
        purpose: Purpose::Tests,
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
        kind: Kind::Renamed { program: "kube-apiserver", name: "kube-apiserver-oldest" },
        purpose: Purpose::Tests,
        sources: &[
            Source::Conda { package: "kubernetes-server", version: OLDEST_KUBERNETES },
            kube_apiserver_release(OLDEST_KUBERNETES),
        ],
    },
    Tool {
        kind: Kind::Renamed { program: "kube-apiserver", name: "kube-apiserver-newest" },
        purpose: Purpose::Tests,
        sources: &[
            Source::Go(Module::KubeApiserver { version: NEWEST_KUBERNETES }),
            kube_apiserver_release(NEWEST_KUBERNETES),
        ],
    },
    Tool {
        kind: Kind::Program("storage-tests"),
        purpose: Purpose::Tests,
        sources: &[Source::Go(Module::StorageTests { version: NEWEST_KUBERNETES })],
    },
    Tool {
        kind: Kind::Program("linearizable"),
        purpose: Purpose::Tests,
        sources: &[Source::Go(Module::Linearizable { version: PORCUPINE })],
    },
    Tool {
        kind: Kind::Program("cert-manager"),
        purpose: Purpose::Tests,
        sources: &[Source::Go(Module::CertManager { version: CERT_MANAGER })],
    },
    Tool {
        kind: Kind::Renamed { program: "patroni", name: "patroni-newest" },
        purpose: Purpose::Clients,
        sources: &[Source::PyPi { package: "patroni", version: PATRONI }],
    },
    Tool { kind: Kind::Program("helm"), purpose: Purpose::Chart, sources: &helm(HELM_4) },
    Tool {
        kind: Kind::Renamed { program: "helm", name: "helm3" },
        purpose: Purpose::Tests,
        sources: &helm(HELM_3),
    },
    Tool {
        kind: Kind::Program("prometheus"),
        purpose: Purpose::Tests,
        sources: PROMETHEUS_SOURCES,
    },
    Tool { kind: Kind::Program("promtool"), purpose: Purpose::Tests, sources: PROMETHEUS_SOURCES },
    Tool {
        kind: Kind::Program("weed"),
        purpose: Purpose::Tests,
        // Its makers publish only MD5 sums, which cannot vouch for a download.
        sources: &[Source::Conda { package: "seaweedfs", version: SEAWEEDFS }],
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
            Source::Conda { package: "coredns", version: COREDNS },
            Source::Release(Release::Archive {
                name: "coredns",
                version: COREDNS,
                location: "github.com/coredns/coredns/releases/download/v{version}",
                archive: "coredns_{version}_linux_{arch}.tgz",
                checksums: "coredns_{version}_linux_{arch}.tgz.sha256",
            }),
        ],
    },
    Tool {
        kind: Kind::Program("tilt"),
        purpose: Purpose::Node,
        sources: &[
            Source::Conda { package: "tilt", version: TILT },
            Source::Release(Release::Archive {
                name: "tilt",
                version: TILT,
                location: "github.com/tilt-dev/tilt/releases/download/v{version}",
                archive: "tilt.{version}.linux.{machine}.tar.gz",
                checksums: "checksums.txt",
            }),
        ],
    },
    Tool {
        kind: Kind::Program("crane"),
        purpose: Purpose::Node,
        sources: &[
            Source::Conda { package: "crane", version: CRANE },
            Source::Release(Release::Archive {
                name: "crane",
                version: CRANE,
                location: "github.com/google/go-containerregistry/releases/download/v{version}",
                archive: "go-containerregistry_Linux_{machine}.tar.gz",
                checksums: "checksums.txt",
            }),
        ],
    },
    Tool {
        kind: Kind::Program("cargo-deny"),
        purpose: Purpose::Lint,
        sources: &[
            Source::Conda { package: "cargo-deny", version: CARGO_DENY },
            Source::Release(Release::Archive {
                name: "cargo-deny",
                version: CARGO_DENY,
                location: "github.com/EmbarkStudios/cargo-deny/releases/download/{version}",
                archive: "cargo-deny-{version}-{cpu}-unknown-linux-musl.tar.gz",
                checksums: "cargo-deny-{version}-{cpu}-unknown-linux-musl.tar.gz.sha256",
            }),
        ],
    },
    Tool {
        kind: Kind::Program("actionlint"),
        purpose: Purpose::Lint,
        sources: &[
            Source::Conda { package: "actionlint", version: ACTIONLINT },
            Source::Release(Release::Archive {
                name: "actionlint",
                version: ACTIONLINT,
                location: "github.com/rhysd/actionlint/releases/download/v{version}",
                archive: "actionlint_{version}_linux_{arch}.tar.gz",
                checksums: "actionlint_{version}_checksums.txt",
            }),
        ],
    },
];

/// Each etcd series that the tests cover, with how many of its versions they need.
pub const TESTED_ETCD: &[(&str, usize)] = &[("3.4", 1), ("3.5", 2), ("3.6", 1), ("3.7", 1)];
