//! Tables and JSON on the standard output.

use std::io::{ErrorKind, Write};

use anyhow::Result;
use comfy_table::{Table, presets};
use serde::Serialize;

use crate::session::Session;

/// A reader that has had enough, such as `head`, is no error.
pub fn print(text: &str) -> Result<()> {
    match writeln!(std::io::stdout(), "{text}") {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(()),
    }
}

/// Prints `value` with `-o json`, and `text` otherwise.
pub fn show(
    session: &Session,
    value: &impl Serialize,
    text: impl FnOnce() -> String,
) -> Result<()> {
    print(&if session.global.output.is_some() {
        serde_json::to_string_pretty(value)?
    } else {
        text()
    })
}

/// It is empty if there are no rows.
pub fn table<const N: usize>(
    header: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> String {
    let mut table = Table::new();
    table
        .load_style(presets::NOTHING)
        .set_header(header)
        .add_rows(rows.into_iter().map(|row| row.map(|cell| plain(&cell))));
    table.column_iter_mut().for_each(|column| _ = column.set_padding((0, 3)));
    if table.is_empty() { String::new() } else { table.trim_fmt() }
}

/// Messages can quote a tenant's text, which must not steer the terminal.
pub fn plain(text: &str) -> String {
    text.replace(char::is_control, " ")
}

pub fn or_dash(value: Option<impl ToString>) -> String {
    value.map_or_else(|| "-".to_owned(), |it| it.to_string())
}

pub fn size(bytes: i64) -> String {
    api::rounded_size(bytes.unsigned_abs())
}
