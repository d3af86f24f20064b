//! A profile's figures as tables and sentences, which the terminal and the page both show.

pub(crate) mod figure;
pub(crate) mod heading;
pub(crate) mod table;
pub(crate) mod tables;
pub(crate) mod text;
