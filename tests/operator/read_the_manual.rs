//! A reader looks up a reason, a flag, a value or an alert, or follows a link, and finds it.

use std::path::{Path, PathBuf};

use testbed::{chart::in_checkout, process, sandbox};

use crate::support::*;

fn read(path: &str) -> Result<String> {
    std::fs::read_to_string(in_checkout(path)).context(path.to_owned())
}

fn ensure_in_reference<'a>(page: &str, names: impl IntoIterator<Item = &'a str>) -> Result<()> {
    let reference = read(&format!("doc/reference/{page}"))?;
    let (found, missing): (Vec<_>, Vec<_>) =
        names.into_iter().partition(|name| reference.contains(&format!("`{name}`")));
    ensure!(missing.is_empty() && !found.is_empty(), "doc/reference/{page} lacks {missing:?}");
    Ok(())
}

#[tokio::test]
async fn every_flag_is_in_the_reference() -> Result<()> {
    let mut help = String::new();
    for words in [&["run"][..], &["gateway"], &["backup", "restore"], &["backup", "verify"]] {
        let mut command = sandbox::command(OPERATOR)?;
        command.args(words).arg("--help");
        help += &process::run(command).await?;
    }
    let flags = help.lines().map(str::trim).filter(|line| line.starts_with("--"));
    ensure_in_reference("operator.md", flags.filter_map(|line| line.split([' ', '[']).next()))
}

#[test]
fn every_value_and_alert_is_in_the_reference() -> Result<()> {
    fn leaves(schema: &Value, path: &str) -> Vec<String> {
        let Some(fields) = schema["properties"].as_object() else {
            return vec![path[1..].to_owned()];
        };
        fields.iter().flat_map(|(name, field)| leaves(field, &format!("{path}.{name}"))).collect()
    }
    let schema = serde_json::from_str(&read("charts/etcdetcetc/values.schema.json")?)?;
    ensure_in_reference("chart.md", leaves(&schema, "").iter().map(String::as_str))?;
    let alerts = read("charts/etcdetcetc/files/alerts.yaml")?;
    let alerts = alerts.lines().filter_map(|line| line.trim().strip_prefix("- alert: "));
    ensure_in_reference("metrics.md", alerts)
}

#[test]
fn every_ready_reason_has_a_cause_and_a_fix() -> Result<()> {
    let source = read("crates/api/src/condition.rs")?;
    let (_, rest) = source.split_once("pub enum Reason {").context("the reasons have moved")?;
    let variants = rest.lines().take_while(|line| *line != "}").map(str::trim);
    let reasons: Vec<_> = variants
        .filter(|line| !line.starts_with('/'))
        .filter_map(|line| line.strip_suffix(','))
        .collect();
    assert!(reasons.contains(&"InvalidSpec"), "{reasons:?}");

    // In any case, since `TlsFailed` is written `TLSFailed`.
    let page = read("doc/reference/conditions.md")?.to_lowercase();
    let has_row = |reason: &&str| {
        let start = format!("| `{}` |", reason.to_lowercase());
        let mut rows = page.lines().filter_map(|line| line.strip_prefix(&start));
        rows.any(|row| row.split('|').filter(|cell| !cell.trim().is_empty()).count() == 2)
    };
    let missing: Vec<_> = reasons.into_iter().filter(|reason| !has_row(reason)).collect();
    ensure!(missing.is_empty(), "doc/reference/conditions.md lacks {missing:?}");
    Ok(())
}

/// The README, the changelog, and every page under `doc`.
fn pages() -> Result<Vec<PathBuf>> {
    let mut pages = ["README.md", "CHANGELOG.md"].map(in_checkout).to_vec();
    let mut folders = vec![in_checkout("doc")];
    while let Some(folder) = folders.pop() {
        for entry in folder.read_dir()? {
            let path = entry?.path();
            if path.is_dir() {
                folders.push(path);
            } else if path.extension().is_some_and(|it| it == "md") {
                pages.push(path);
            }
        }
    }
    Ok(pages)
}

/// A page without its code blocks.
fn prose(page: &Path) -> Result<String> {
    Ok(std::fs::read_to_string(page)?.split("```").step_by(2).collect())
}

/// The anchor that GitHub gives a heading.
fn anchor(heading: &str) -> String {
    let words = heading.trim_start_matches('#').trim().to_lowercase().replace(' ', "-");
    words.chars().filter(|c| c.is_alphanumeric() || matches!(c, '-' | '_')).collect()
}

/// Returns the file that a relative link on `page` leads to.
fn follow(page: &Path, link: &str) -> Result<PathBuf> {
    let (file, fragment) = link.split_once('#').unwrap_or((link, ""));
    let target = if file.is_empty() { page.to_owned() } else { page.with_file_name(file) };
    let target = target.canonicalize()?;
    if !fragment.is_empty() {
        let text = prose(&target)?;
        let mut headings = text.lines().filter(|line| line.starts_with('#'));
        ensure!(headings.any(|heading| anchor(heading) == fragment), "no such heading");
    }
    Ok(target)
}

#[test]
fn every_link_resolves_and_the_readme_lists_every_page() -> Result<()> {
    let (mut faults, mut listed) = (Vec::new(), Vec::new());
    for page in pages()? {
        let text = prose(&page)?;
        let links = text.split("](").skip(1).filter_map(|rest| rest.split(')').next());
        for link in links.filter(|link| !link.contains("://")) {
            match follow(&page, link) {
                Ok(target) if page.ends_with("README.md") => listed.push(target),
                Ok(_) => {}
                Err(error) => faults.push(format!("{}: {link}: {error}", page.display())),
            }
        }
    }
    for page in pages()? {
        if !page.ends_with("README.md") && !listed.contains(&page.canonicalize()?) {
            faults.push(format!("README.md does not link to {}", page.display()));
        }
    }
    ensure!(faults.is_empty(), "{}", faults.join("\n"));
    Ok(())
}
