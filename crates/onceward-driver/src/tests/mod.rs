//! Stories of one driver, for what the model check cannot reach cheaply: long spans of time, big maps and deploys.

mod acquiring;
mod adopting;
mod heartbeats;
mod lingering;
mod setting_aside;
mod sharing_writes;
mod stalling;
mod story;
