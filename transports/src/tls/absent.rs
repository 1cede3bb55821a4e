//! Takes the place of rustls where the feature is off. No value of these types can exist.

use std::io::{self, IoSlice};
use std::os::fd::BorrowedFd;

use tokio::io::Interest;

use super::Pem;
use super::error::{OwnFault, PemError, TlsError};

/// An end's certificate and key, and whom it trusts.
pub enum Identity {}

pub(super) enum Session {}

impl Identity {
    /// Always fails, so that nothing is sent in the clear by mistake.
    pub fn new(_: &Pem, _: Option<&str>) -> Result<Self, PemError> {
        Err(PemError::NotBuilt)
    }

    /// Why a peer with the same settings would refuse this end.
    pub fn own_fault(&self) -> Option<OwnFault> {
        match *self {}
    }
}

impl Session {
    pub(super) fn new(identity: &Identity, _: bool) -> Result<Self, TlsError> {
        match *identity {}
    }

    pub(super) fn handshake(&mut self, _: BorrowedFd<'_>) -> Result<Option<Interest>, TlsError> {
        match *self {}
    }

    pub(super) fn read(&mut self, _: BorrowedFd<'_>, _: &mut [u8]) -> io::Result<usize> {
        match *self {}
    }

    pub(super) fn write(&mut self, _: BorrowedFd<'_>, _: &[IoSlice<'_>]) -> io::Result<usize> {
        match *self {}
    }
}
