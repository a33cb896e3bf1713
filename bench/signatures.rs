//! Prints how many bare Ed25519 signatures all cores check in a second. `scripts/bench verify` compares us with that.

use std::hint::black_box;
use std::time::Instant;

use ed25519_dalek::{Signer, SigningKey};

const EACH: u32 = 100_000;

fn main() {
    // About as long as what an envelope signs.
    let (key, message) = (SigningKey::from_bytes(&[1; 32]), [7; 192]);
    let (public, signature) = (key.verifying_key(), key.sign(&message));
    let (cores, began) = (std::thread::available_parallelism().map_or(1, Into::into), Instant::now());
    std::thread::scope(|scope| {
        for _ in 0..cores {
            scope.spawn(|| {
                (0..EACH).for_each(|_| assert!(public.verify_strict(black_box(&message), &signature).is_ok()))
            });
        }
    });
    println!("{}", f64::from(EACH) * cores as f64 / began.elapsed().as_secs_f64());
}
