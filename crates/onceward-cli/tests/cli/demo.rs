//! The demo, as a user runs it.

use std::process::Command;

use serde_json::{Value, json};
use tempfile::TempDir;

/// Whether the command succeeded, and all that it printed.
fn onceward(folder: &TempDir, args: &[&str]) -> (bool, String) {
    let mut command = Command::new(env!("CARGO_BIN_EXE_onceward"));
    let output = command.args(args).current_dir(folder).env_clear().output().expect("the program starts");
    (output.status.success(), String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned())
}

fn json_of(folder: &TempDir, args: &[&str]) -> Value {
    let (succeeded, printed) = onceward(folder, &[args, &["--json"]].concat());
    assert!(succeeded, "{printed}");
    serde_json::from_str(&printed).expect("it prints JSON")
}

fn with_tickets(tickets: &str) -> TempDir {
    let folder = TempDir::new().expect("there is a temporary folder");
    std::fs::write(folder.path().join("my tickets.jsonl"), tickets).expect("the file can be written");
    folder
}

const GOOD: &str = r#"{"id": "a", "order": "1", "cents": 100, "text": "Refund, please"}"#;

#[test]
fn the_demo_pays_once_every_time_and_leaves_its_run_behind() {
    let folder = TempDir::new().unwrap();
    for _ in 0..2 {
        let demo = json_of(&folder, &["demo"]);
        assert_eq!(demo["cents"], json!({"owed": 23549, "onceward": 23549, "plain_restart": 40698}));
        let run = demo["run"].as_str().unwrap();
        assert_eq!(json_of(&folder, &["show", run])["status"], "completed");
        assert!(onceward(&folder, &["log", run]).1.contains("says the lookup"));
    }
    assert!(onceward(&folder, &["demo"]).1.contains("SIGKILL"));
}

#[test]
fn a_file_may_have_a_bom_crlf_and_blank_lines() {
    let folder = with_tickets(&format!("\u{feff}{GOOD}\r\n\r\n{}", GOOD.replace("\"a\"", "\"b\"")));
    assert_eq!(json_of(&folder, &["demo", "my tickets.jsonl"])["cents"]["onceward"], 200);
}

#[test]
fn a_bad_line_is_named_before_anything_is_done() {
    for (line, cause) in [
        ("{oops", "key must be a string"),
        (r#"{"id": "b", "order": "1", "text": ""}"#, "missing field `cents`"),
        (&GOOD.replace("100", "-1"), "-1"),
        (GOOD, "already on line 1"),
    ] {
        let folder = with_tickets(&format!("{GOOD}\n\n{line}\n"));
        let (succeeded, printed) = onceward(&folder, &["demo", "my tickets.jsonl"]);
        assert!(!succeeded && printed.contains("line 3: ") && printed.contains(cause), "{printed}");
        assert!(!folder.path().join(".onceward").exists());
    }
}
