//! The places that a tool can come from.

use std::fmt;

use super::go::Module;
use super::release::Release;

pub const SOURCE_KINDS: [&str; 5] = ["conda", "debian", "go", "pypi", "release"];

pub enum Source {
    Conda {
        package: &'static str,
        version: &'static str,
    },
    Debian {
        suite: &'static str,
        packages: &'static [&'static str],
    },
    /// Built with conda-forge's Go, so that the system's may be old or missing.
    Go(Module),
    /// Without its dependencies, which the system's older version of it brings.
    PyPi {
        package: &'static str,
        version: &'static str,
    },
    Release(Release),
}

impl Source {
    pub fn kind(&self) -> &'static str {
        let [conda, debian, go, pypi, release] = SOURCE_KINDS;
        match self {
            Self::Conda { .. } => conda,
            Self::Debian { .. } => debian,
            Self::Go(_) => go,
            Self::PyPi { .. } => pypi,
            Self::Release(_) => release,
        }
    }

    pub fn folder_name(&self) -> String {
        let name = match self {
            Self::Conda { package, version } | Self::PyPi { package, version } => {
                format!("{package}-{version}")
            }
            Self::Go(module) => module.name(),
            Self::Debian { suite, packages } => format!("{suite}-{}", packages.join("+")),
            Self::Release(release) => release.name(),
        };
        format!("{}-{name}", self.kind())
    }

    pub fn requirement(&self) -> &'static str {
        match self {
            Self::Conda { .. } | Self::Go(_) => "micromamba",
            Self::PyPi { .. } => "Python with pip",
            Self::Debian { .. } => "apt with a Debian mirror",
            Self::Release(_) => "curl and tar, on Linux for amd64 or arm64",
        }
    }
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Conda { package, version } => write!(f, "conda-forge's {package} {version}"),
            Self::Debian { suite, packages } => {
                write!(f, "Debian {suite}'s {}", packages.join(" and "))
            }
            Self::Go(module) => write!(f, "the Go module of {}", module.name()),
            Self::PyPi { package, version } => write!(f, "PyPI's {package} {version}"),
            Self::Release(release) => write!(f, "the release {}", release.name()),
        }
    }
}
