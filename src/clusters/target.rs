//! Reads how to reach an etcd from a list of endpoints and a Secret.

use api::{Problem, Reason};
use etcd::transport::Tls;
use etcd::{Endpoint, Login, Target};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Secret;

use crate::secret::{CA_CERT, Contents, PASSWORD, USERNAME};

/// `entries` come with the name of their field.
pub fn target(entries: (&str, &[String]), secret: Option<&Secret>) -> Result<Target, Problem> {
    let trust = secret.map(|it| Contents(it).trust()).transpose()?.flatten();
    let endpoints = endpoints(entries, trust.is_some())?;
    let has_tls = endpoints.iter().any(|endpoint| endpoint.tls);
    let secret = match secret {
        Some(secret) => Contents(secret),
        None if has_tls => {
            return Err(Problem::invalid_field(
                entries.0,
                format!("https endpoints need a Secret with {CA_CERT}; name one"),
            ));
        }
        None => return Ok(Target { endpoints, tls: None, login: None }),
    };
    let login =
        secret.pair((USERNAME, secret.line(USERNAME)?), (PASSWORD, secret.line(PASSWORD)?))?;
    let login = login.map(|(username, password)| Login {
        username: username.to_owned(),
        password: password.into(),
    });
    let tls = match trust {
        _ if !has_tls => None,
        Some(trust) => Some(Tls { trust, identity: secret.identity(Timestamp::now())? }),
        None => {
            return Err(secret.invalid(format!(
                "https endpoints need {CA_CERT}; add the CA of etcd's server certificate"
            )));
        }
    };
    Ok(Target { endpoints, tls, login })
}

/// An entry may be a comma-separated list, like `ETCDCTL_ENDPOINTS`.
fn endpoints(
    (field, entries): (&str, &[String]),
    tls_by_default: bool,
) -> Result<Vec<Endpoint>, Problem> {
    const MAX: usize = 32;
    let mut endpoints: Vec<Endpoint> = Vec::new();
    for (index, entry) in entries.iter().enumerate() {
        for text in entry.trim().trim_end_matches(',').split(',') {
            let endpoint = Endpoint::parse(text, tls_by_default).map_err(|fault| {
                Reason::InvalidSpec.because(format!("{field}[{index}] {fault}"))
            })?;
            if !endpoints.contains(&endpoint) {
                endpoints.push(endpoint);
            }
        }
    }
    let fault = match endpoints.first() {
        None => "give at least one URL, such as https://etcd.example.com:2379",
        Some(_) if endpoints.len() > MAX => "there are more than 32; one for each member is enough",
        Some(first) if endpoints.iter().any(|other| other.tls != first.tls) => {
            "some are http and some https; use one scheme for all"
        }
        Some(_) => return Ok(endpoints),
    };
    Err(Problem::invalid_field(field, fault))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_lists_as_people_paste_them() {
        let read = |entries: &[&str]| {
            let entries: Vec<String> = entries.iter().map(|text| text.to_string()).collect();
            endpoints(("spec.endpoints", &entries), true)
                .map(|all| all.iter().map(Endpoint::to_string).collect::<Vec<_>>().join(" "))
        };
        assert_eq!(read(&["a:1, b:2,", "https://a:1/"]).unwrap(), "https://a:1 https://b:2");
        assert!(read(&["http://a:1", "b:2"]).unwrap_err().message.contains("one scheme"));
        assert!(read(&["a:1", "b c"]).unwrap_err().message.starts_with("spec.endpoints[1] "));
        let many: Vec<String> = (1..=33).map(|port| format!("a:{port}")).collect();
        assert!(read(&[&many.join(",")]).unwrap_err().message.contains("more than 32"));
    }
}
