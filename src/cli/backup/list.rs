//! `etcdetcetc backup list`: one row for each window.

use backup::timestamp;
use comfy_table::{Table, presets};

use super::arguments::Selection;
use super::{catalogs, print, progress};
use crate::error::Error;

pub async fn run(selection: &Selection) -> Result<(), Error> {
    let (store, mut table, mut damage) = (selection.store.open()?, Table::new(), Vec::new());
    table.load_style(presets::NOTHING);
    table.set_header(["CLUSTER", "FROM", "UNTIL", "REVISIONS", "BASES", "SIZE", "STORE ID"]);
    let bar = progress("Listing", "backups", None);
    for catalog in catalogs(&store, selection.cluster.as_ref()).await? {
        damage.extend(catalog.unreadable.iter().map(|it| it.error.to_string()));
        for mut chain in catalog.chains.into_iter().rev().filter(|it| !it.bases().is_empty()) {
            let (size, missing) = chain.survey(&store).await?;
            damage.extend(missing.map(|error| error.to_string()));
            let revisions = format!("{}-{}", chain.revisions().start(), chain.revisions().end());
            let details = [
                revisions,
                chain.bases().len().to_string(),
                api::rounded_size(size),
                chain.origin.store_id.clone(),
            ];
            let windows = chain
                .windows()
                .into_iter()
                .map(|it| [it.from, it.until].map(|second| timestamp(second).to_string()));
            let mut windows: Vec<[String; 2]> = windows.collect();
            if windows.is_empty() {
                windows.push(["-", "-"].map(str::to_owned));
            }
            // The details are those of the whole chain, so they stand beside its first window only.
            let mut details = Some(details);
            for window in windows {
                table.add_row(
                    [catalog.cluster.to_string()]
                        .into_iter()
                        .chain(window)
                        .chain(details.take().into_iter().flatten()),
                );
            }
            bar.inc(1);
        }
    }
    drop(bar);
    for column in table.column_iter_mut() {
        column.set_padding((0, 3));
    }
    print(table.trim_fmt())?;
    if damage.is_empty() { Ok(()) } else { Err(Error(damage.join("\n"))) }
}
