//! What the plugin does before it reaches Kubernetes. The operator's tests run the rest.

use std::process::Command;

/// The exit code, and all that was printed.
fn run(arguments: &[&str]) -> (Option<i32>, String) {
    let output = Command::new(env!("CARGO_BIN_EXE_kubectl-etc"))
        .env_clear()
        .args(arguments)
        .output()
        .unwrap();
    (output.status.code(), String::from_utf8([output.stdout, output.stderr].concat()).unwrap())
}

#[test]
fn wrong_arguments_name_their_fix() {
    for (arguments, phrase) in [
        (&["restore", "app"][..], "--time"),
        (&["restore", "app", "--time", "yesterday"], "such as 10m"),
        (&["move", "a/b/c", "--to", "spare"], "NAMESPACE/NAME"),
        (&["status", "-n", "../secrets"], "namespace"),
        (&["drain", "hub", "-l", "tier!=gold"], "KEY=VALUE"),
        (&["ctl", "app", "get", "key"], "--"),
    ] {
        let (code, printed) = run(arguments);
        assert!(code == Some(2) && printed.contains(phrase), "{arguments:?}: {printed}");
    }
}

#[test]
fn a_broken_kubeconfig_is_not_quoted() {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, "users:\n- user: {token: hunter2, \n- [").unwrap();
    let (code, printed) = run(&["status", "--kubeconfig", file.path().to_str().unwrap()]);
    assert!(
        code == Some(1) && printed.contains("kubeconfig") && !printed.contains("hunter2"),
        "{printed}"
    );
}

#[test]
fn bash_completes_commands_and_flags() {
    let complete = |words: &str, index: usize| {
        let call = format!(
            r#"COMP_WORDS=({words}) COMP_CWORD={index}; $(complete -p kubectl-etc | sed 's/.*-F //; s/ .*//') kubectl-etc "${{COMP_WORDS[-1]}}" "${{COMP_WORDS[-2]}}"; echo "${{COMPREPLY[@]}}""#
        );
        let script = run(&["completion", "bash"]).1 + &call;
        String::from_utf8(Command::new("bash").args(["-c", &script]).output().unwrap().stdout)
            .unwrap()
    };
    assert_eq!(
        [complete("kubectl-etc dr", 1), complete("kubectl-etc drain --par", 2)],
        ["drain\n", "--parallelism\n"]
    );
}
