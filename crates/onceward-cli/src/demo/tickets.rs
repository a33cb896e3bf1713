//! The demo's file of support tickets: one JSON object to a line.

use std::collections::HashMap;
use std::io::Read;
use std::path::Path;

use serde::{Deserialize, Serialize};

use crate::output::Problem;

const MAX_FILE_BYTES: u64 = 16 << 20;
const SHAPE: &str = r#"{"id": "T-1", "order": "1042", "cents": 1250, "text": "Charged twice"}"#;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Ticket {
    pub(super) id: String,
    pub(super) order: String,
    pub(super) cents: u32,
    pub(super) text: String,
}

/// Reads all the tickets in `file`, or the bundled ones, so that a bad line is found before anything is paid.
pub(super) fn read(file: Option<&Path>) -> Result<Vec<Ticket>, Problem> {
    let Some(file) = file else { return parse(include_bytes!("tickets.jsonl")).map_err(Problem::invalid) };
    let mut bytes = Vec::new();
    let read = std::fs::File::open(file).and_then(|file| file.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes));
    let tickets = match read {
        Err(error) => Err(format!("it cannot be read: {error}")),
        Ok(size) if size as u64 > MAX_FILE_BYTES => {
            Err(format!("it is over the limit of {} MiB", MAX_FILE_BYTES >> 20))
        }
        Ok(_) => parse(&bytes),
    };
    tickets.map_err(|why| Problem::invalid(format!("{}: {why}. Nothing was paid.", file.display())))
}

fn parse(bytes: &[u8]) -> Result<Vec<Ticket>, String> {
    if bytes.starts_with(b"\xff\xfe") || bytes.starts_with(b"\xfe\xff") {
        return Err("it is in UTF-16; save it as UTF-8".to_owned());
    }
    let (mut tickets, mut lines_by_id) = (Vec::new(), HashMap::new());
    for (number, line) in (1..).zip(bytes.split(|byte| *byte == b'\n')) {
        let line = std::str::from_utf8(line).map_err(|_| format!("line {number} is not UTF-8"))?;
        let line = line.trim_start_matches('\u{feff}').trim();
        if line.is_empty() {
            continue;
        }
        let ticket = parse_line(line).map_err(|why| format!("line {number}: {why}; a line looks like {SHAPE}"))?;
        if let Some(first) = lines_by_id.insert(ticket.id.clone(), number) {
            return Err(format!("line {number}: the id {:?} is already on line {first}", ticket.id));
        }
        tickets.push(ticket);
    }
    if tickets.is_empty() { Err(format!("it has no tickets; a line looks like {SHAPE}")) } else { Ok(tickets) }
}

fn parse_line(line: &str) -> Result<Ticket, String> {
    if line.contains('\r') {
        return Err("its lines end in a lone carriage return; save it with LF or CRLF".to_owned());
    }
    if !line.starts_with('{') {
        return Err("it is not a JSON object".to_owned());
    }
    // Each line is parsed alone, so the line number in serde's message would always be 1.
    let ticket: Ticket = serde_json::from_str(line)
        .map_err(|error| error.to_string().replace("line 1 ", "").replace("u32", "a whole number of cents"))?;
    match ticket {
        Ticket { cents: 0, .. } => Err("cents must be at least 1".to_owned()),
        Ticket { id, order, .. } if id.is_empty() || order.is_empty() => {
            Err("id and order must not be empty".to_owned())
        }
        ticket => Ok(ticket),
    }
}
