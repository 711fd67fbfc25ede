//! Intel Processor Trace.

mod clock;
mod flow;
mod packet;
mod parser;
mod scanner;
mod schedule;
mod stepper;
mod walk;

pub(crate) use clock::{Clock, Timing};
pub use packet::{Bits, Ip, Packet};
pub(crate) use scanner::{Scanner, find_psb};
pub(crate) use schedule::Schedule;
pub(crate) use stepper::{Filter, Pt, Setup};
