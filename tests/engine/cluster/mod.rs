//! Engines as an operator runs them: named, drained, scraped, encrypted and rolled.

mod addresses;
mod credentials;
mod draining;
mod monitoring;
mod prometheus;
mod rolling;
mod setting;
mod tls;
