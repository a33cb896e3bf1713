//! A reply as the streams that browsers' chat clients read.
