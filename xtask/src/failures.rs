//! Repeats at the end why each test failed, since the logs that follow a failure bury its cause.

use std::io::{self, BufRead, BufReader, Write};
use std::process::{Command, Stdio};

use anyhow::{Context, Result};

const LINES_PER_TEST: usize = 3;
const LINE_LIMIT: usize = 600;

#[derive(Default)]
pub struct Failures {
    summary: String,
    /// How many more lines belong to the test that was named last.
    wanted: usize,
}

impl Failures {
    /// Runs tests, passes their output on, and says whether they passed.
    pub fn watch(&mut self, tests: &mut Command) -> Result<bool> {
        let mut child = tests.stdout(Stdio::piped()).spawn().context("cannot run cargo")?;
        let output = BufReader::new(child.stdout.take().context("cargo has no output")?);
        for line in output.split(b'\n') {
            let line = String::from_utf8_lossy(&line?).into_owned();
            writeln!(io::stdout(), "{line}")?;
            self.read(&line);
        }
        Ok(child.wait()?.success())
    }

    fn read(&mut self, line: &str) {
        if let Some(name) =
            line.strip_prefix("---- ").and_then(|it| it.strip_suffix(" stdout ----"))
        {
            self.summary += &format!("\n{name}");
            self.wanted = LINES_PER_TEST;
        } else if line == "failures:" {
            self.wanted = 0;
        } else if self.wanted > 0 && !line.trim().is_empty() {
            self.summary += &format!("\n    {}", &line[..line.floor_char_boundary(LINE_LIMIT)]);
            self.wanted -= 1;
        }
    }

    /// Each failed test with the start of its output, every line after a line break.
    pub fn summary(&self) -> &str {
        &self.summary
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_failed_test_is_named_with_the_start_of_its_output() {
        let output = "test a ... FAILED\n\nfailures:\n\n---- a stdout ----\n1\n\n2\n3\n4\n\n---- b stdout ----\n5\n\nfailures:\n    a\n";
        let mut failures = Failures::default();
        output.lines().for_each(|line| failures.read(line));
        assert_eq!(failures.summary(), "\na\n    1\n    2\n    3\nb\n    5");
        assert!(!failures.watch(&mut Command::new("false")).unwrap());
        assert!(failures.watch(&mut Command::new("true")).unwrap());
    }
}
