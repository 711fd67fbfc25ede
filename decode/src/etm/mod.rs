//! CoreSight ETMv4 and ETE.
//!
//! Bytes become [`Packet`]s, packets become elements, speculation decides which elements really
//! happened, and those move the flow through the code.

mod config;
mod element;
mod flow;
pub(crate) mod frames;
mod packet;
mod parser;
mod scanner;
mod speculation;
mod stepper;

pub(crate) use config::Config;
pub use packet::{Address, AddressForm, Atoms, Context, Packet};
pub(crate) use scanner::Scanner;
pub(crate) use stepper::Etm;
