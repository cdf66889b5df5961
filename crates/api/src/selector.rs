//! Choosing clusters by their labels.

use std::collections::BTreeMap;

use kube::KubeSchema;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::reference::NAMESPACE_PATTERN;

/// A Kubernetes label selector. An empty one matches every cluster.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct LabelSelector {
    /// The labels that a cluster must have.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub match_labels: BTreeMap<String, String>,

    /// Further requirements on its labels. All of them must hold.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 32))]
    pub match_expressions: Vec<Requirement>,
}

/// The clusters that a tenant may be placed on.
#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct ClusterSelector {
    /// The clusters' namespace. The default is the tenant's.
    #[schemars(length(max = 63), pattern(NAMESPACE_PATTERN))]
    pub namespace: Option<String>,

    #[serde(flatten)]
    pub labels: LabelSelector,
}

/// A requirement on one label.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, KubeSchema)]
#[x_kube(validation = Rule::new("(self.operator == 'In' || self.operator == 'NotIn') == (has(self.values) && size(self.values) > 0)")
    .message("In and NotIn need values, and Exists and DoesNotExist take none"))]
pub struct Requirement {
    /// The label's key.
    pub key: String,

    /// In, NotIn, Exists or DoesNotExist.
    pub operator: LabelOperator,

    /// The values for In and NotIn.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub values: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum LabelOperator {
    In,
    NotIn,
    Exists,
    DoesNotExist,
}

impl LabelSelector {
    pub fn matches(&self, labels: &BTreeMap<String, String>) -> bool {
        let holds = |Requirement { key, operator, values }: &Requirement| {
            let is_listed = labels.get(key).is_some_and(|value| values.contains(value));
            match operator {
                LabelOperator::In => is_listed,
                LabelOperator::NotIn => !is_listed,
                LabelOperator::Exists => labels.contains_key(key),
                LabelOperator::DoesNotExist => !labels.contains_key(key),
            }
        };
        self.match_labels.iter().all(|(key, value)| labels.get(key) == Some(value))
            && self.match_expressions.iter().all(holds)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn it_selects_as_kubernetes_does() {
        let clusters = [json!({}), json!({"tier": "gold"}), json!({"tier": "tin"})];
        let on_tier = |operator, values| json!({"matchExpressions": [{"key": "tier", "operator": operator, "values": values}]});
        for (selector, expected) in [
            (json!({}), [true; 3]),
            (json!({"matchLabels": {"tier": "gold"}}), [false, true, false]),
            (on_tier("In", vec!["tin", "lead"]), [false, false, true]),
            (on_tier("NotIn", vec!["tin"]), [true, true, false]),
            (on_tier("Exists", vec![]), [false, true, true]),
            (on_tier("DoesNotExist", vec![]), [true, false, false]),
        ] {
            let selector: LabelSelector = serde_json::from_value(selector).unwrap();
            let found =
                clusters.clone().map(|it| selector.matches(&serde_json::from_value(it).unwrap()));
            assert_eq!(found, expected, "{selector:?}");
        }
    }
}
