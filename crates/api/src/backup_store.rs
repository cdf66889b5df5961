//! `EtcdBackupStore`: a bucket or a folder that holds backups.

use kube::{CustomResource, KubeSchema};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::condition::impl_status;
use super::{Conditions, SecretRef};

/// Where the backups are kept, and with which credentials and keys.
#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, CustomResource, KubeSchema)]
#[kube(
    group = "etcdetcetc.io",
    version = "v1alpha1",
    kind = "EtcdBackupStore",
    doc = "An S3 bucket or a folder that holds the backups of the clusters in its namespace.",
    namespaced,
    shortname = "etcdbs",
    category = "etcdetcetc",
    status = "BackupStoreStatus",
    printcolumn(
        name = "Ready",
        type_ = "string",
        json_path = r#".status.conditions[?(@.type=="Ready")].status"#
    ),
    printcolumn(
        name = "Reason",
        type_ = "string",
        json_path = r#".status.conditions[?(@.type=="Ready")].reason"#
    ),
    printcolumn(name = "URL", type_ = "string", json_path = ".spec.url"),
    printcolumn(name = "Encrypted", type_ = "boolean", json_path = ".status.encrypted"),
    printcolumn(name = "Endpoint", type_ = "string", json_path = ".spec.endpoint", priority = "1"),
    printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp")
)]
#[serde(rename_all = "camelCase")]
#[x_kube(validation = Rule::new("!self.url.matches('^ *[sS]3:') || has(self.credentialsSecretRef) != self.ambientCredentials")
    .message("a bucket needs either credentialsSecretRef or ambientCredentials: true"))]
#[x_kube(validation = Rule::new("!self.url.matches('^ *(?i:file):') || !(has(self.credentialsSecretRef) || self.ambientCredentials || has(self.endpoint))")
    .message("a folder takes no endpoint and no credentials; remove them, or give an s3:// url"))]
pub struct BackupStoreSpec {
    /// Either s3://bucket/path, or file:///path under the operator's --backup-dir.
    #[schemars(length(max = 1024))]
    #[x_kube(validation = Rule::new("self.matches('^ *(?i:s3://[^/@:]+(/|$)|file:///)')")
        .message("url must be like s3://bucket/path or file:///path; the address of an S3 server goes in endpoint"))]
    pub url: String,

    /// The URL of the S3 server. The default is AWS. It uses https unless http:// is written out.
    #[schemars(length(min = 1, max = 1024))]
    #[x_kube(validation = Rule::new("!self.contains('@')")
        .message("endpoint must not hold a login; put the keys in the Secret of credentialsSecretRef"))]
    pub endpoint: Option<String>,

    /// The bucket's region.
    #[serde(default = "default_region")]
    #[schemars(length(min = 1, max = 63))]
    pub region: String,

    /// The Secret with AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY. It may also have AWS_SESSION_TOKEN, and the server's CA as ca.crt.
    pub credentials_secret_ref: Option<SecretRef>,

    /// Uses the operator's own cloud identity. The operator has to run with --allow-ambient-credentials.
    #[serde(default)]
    pub ambient_credentials: bool,

    /// The Secret whose key identity holds age keys, as age-keygen writes them. The first encrypts, and any decrypts. By default backups are not encrypted.
    pub encryption_secret_ref: Option<SecretRef>,
}

fn default_region() -> String {
    "us-east-1".to_owned()
}

/// Whether the store works.
#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct BackupStoreStatus {
    /// The generation of the spec that this status describes.
    pub observed_generation: Option<i64>,

    /// The store's conditions. Ready is True once a write, a read, a list and a delete have worked.
    #[serde(skip_serializing_if = "Conditions::is_empty")]
    pub conditions: Conditions,

    /// Whether new backups are encrypted.
    pub encrypted: Option<bool>,
}

impl_status!(BackupStoreStatus);
