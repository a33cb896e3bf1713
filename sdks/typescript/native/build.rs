//! Leaves Node's own symbols for Node to supply, and keeps the library loaded for as long as its threads may run.

fn main() {
    napi_build::setup();
}
