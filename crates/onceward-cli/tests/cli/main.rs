//! The program, as a process. Most of its commands are tested with the Python package, which installs it.

mod crashtest;
mod demo;
