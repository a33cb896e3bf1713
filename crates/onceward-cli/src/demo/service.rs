//! A stand-in payment service, in a process of its own.
//!
//! It pays whatever it is asked to, as often as it is asked: it is Onceward that keeps a refund from being repeated. It
//! can say whether it has seen a reference. To give the demo its moment, it makes one chosen payment and never replies.

use std::io::{self, BufRead, BufReader, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Payment {
    pub(super) reference: String,
    pub(super) ticket: String,
    pub(super) order: String,
    pub(super) cents: u32,
}

#[derive(Serialize, Deserialize)]
pub(super) enum Request {
    /// Replies with a receipt.
    Pay(Payment),
    /// Replies with the receipt for a reference, if there is one.
    Find(String),
    /// Replies with every payment made.
    Books,
}

/// Sends one request to the service at `address`.
pub(super) fn ask<T: DeserializeOwned>(address: SocketAddr, request: &Request) -> io::Result<T> {
    let stream = TcpStream::connect(address)?;
    send(&stream, request)?;
    receive(&stream)
}

/// Prints its address and serves. When it makes payment number `withhold`, it prints that instead of replying.
pub(super) fn serve(withhold: usize) -> io::Result<()> {
    let listener = TcpListener::bind("127.0.0.1:0")?;
    send(io::stdout(), &listener.local_addr()?)?;
    let (mut books, mut unanswered) = (Vec::<Payment>::new(), Vec::new());
    let receipt = |index: usize| format!("R-{:04}", index + 1);
    for stream in listener.incoming() {
        let stream = stream?;
        // A client that has died is no reason for the service to.
        let _ = match receive(&stream) {
            Ok(Request::Pay(payment)) if books.len() + 1 == withhold => {
                unanswered.push(stream);
                books.push(payment.clone());
                send(io::stdout(), &payment)
            }
            Ok(Request::Pay(payment)) => {
                books.push(payment);
                send(&stream, &receipt(books.len() - 1))
            }
            Ok(Request::Find(reference)) => {
                send(&stream, &books.iter().position(|it| it.reference == reference).map(receipt))
            }
            Ok(Request::Books) => send(&stream, &books),
            Err(error) => Err(error),
        };
    }
    Ok(())
}

pub(super) fn send(mut to: impl Write, message: &impl Serialize) -> io::Result<()> {
    to.write_all(format!("{}\n", serde_json::to_string(message)?).as_bytes())?;
    to.flush()
}

fn receive<T: DeserializeOwned>(from: &TcpStream) -> io::Result<T> {
    read_line(&mut BufReader::new(from))
}

pub(super) fn read_line<T: DeserializeOwned>(from: &mut impl BufRead) -> io::Result<T> {
    let mut line = String::new();
    from.read_line(&mut line)?;
    Ok(serde_json::from_str(&line)?)
}
