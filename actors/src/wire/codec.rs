//! Positional encoding, from an explicit list of each type's fields and variants.
//!
//! The lists do not compile unless they name every field, with its type, and every variant. So a
//! change to a type cannot silently change its bytes. Primitives are bincode's.

use std::net::SocketAddr;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use bincode::config::{Config, standard};
use bincode::de::read::Reader;
use bincode::de::{Decode, Decoder};
use bincode::enc::{Encode, Encoder};
use bincode::error::{DecodeError, EncodeError};
use bincode::serde::Compat;
use kvferry_transports::memory::cuda::IpcExport;
use kvferry_transports::ucx::Export;
use kvferry_transports::{Invitation, MAX_MESSAGE_BYTES, ProcessIdentity};
use serde::de::DeserializeOwned;
use smallvec::SmallVec;

use crate::RequestId;
use crate::formatter::KeyBytes;

/// The most memory that a list's claimed length reserves before its items have been read.
const MAX_RESERVED_BYTES: usize = 1 << 20;

/// A type with a fixed encoding.
pub(crate) trait Wire: Sized {
    fn write(&self, to: &mut impl Encoder) -> Result<(), EncodeError>;
    fn read(from: &mut impl Decoder) -> Result<Self, DecodeError>;
}

/// Appends `value` to `bytes`. Returns false for a variant that has no positional encoding.
pub(crate) fn append(value: &impl Wire, bytes: &mut Vec<u8>) -> bool {
    bincode::encode_into_std_write(Adapter(value), bytes, standard()).is_ok()
}

/// The `T` that `bytes` start with, and the bytes after it.
pub(super) fn parse_prefix<T: Wire>(bytes: &[u8]) -> Option<(T, &[u8])> {
    let (Adapter(value), used) = bincode::decode_from_slice(bytes, bounded()).ok()?;
    Some((value, &bytes[used..]))
}

/// `None` unless `bytes` are exactly one `T`, of a bounded size (S6).
pub(crate) fn parse<T: Wire>(bytes: &[u8]) -> Option<T> {
    parse_prefix(bytes).and_then(|(value, rest)| rest.is_empty().then_some(value))
}

/// `None` unless `bytes` are exactly one `T` in bincode's serde encoding, of a bounded size (S6).
pub fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Option<T> {
    let (value, used) = bincode::serde::decode_from_slice(bytes, bounded()).ok()?;
    (used == bytes.len()).then_some(value)
}

fn bounded() -> impl Config {
    // bincode counts decoded sizes, which for variable-length integers exceed the encoded ones.
    standard().with_limit::<{ 2 * MAX_MESSAGE_BYTES }>()
}

/// Implements bincode's traits, which would otherwise become part of the public types' API.
struct Adapter<T>(T);

impl<T: Wire> Encode for Adapter<&T> {
    fn encode<E: Encoder>(&self, to: &mut E) -> Result<(), EncodeError> {
        self.0.write(to)
    }
}

impl<T: Wire, Context> Decode<Context> for Adapter<T> {
    fn decode<D: Decoder>(from: &mut D) -> Result<Self, DecodeError> {
        T::read(from).map(Self)
    }
}

/// Encodes each struct as its fields, in the order listed. A value that is read must pass the
/// method named after `where`. A field after `except` is not sent, and is read as its default.
/// The two methods after `then` write and read what a later version has added at the end.
macro_rules! structs {
    ($($name:ident { $($field:ident: $type:ty),* $(,)? }
        $(except $absent:ident)? $(where $check:ident)? $(then $write:ident, $read:ident)?;)*) => {const _: () = {
        use bincode::error::{DecodeError, EncodeError};
        use bincode::{de::Decoder, enc::Encoder};
        $(impl $crate::wire::codec::Wire for $name {
            fn write(&self, to: &mut impl Encoder) -> Result<(), EncodeError> {
                $(<$type>::write(&self.$field, to)?;)*
                $(self.$write(to)?;)?
                Ok(())
            }

            fn read(from: &mut impl Decoder) -> Result<Self, DecodeError> {
                let value = Self { $($field: <$type>::read(from)?,)* $($absent: Default::default())? };
                $(let value = value.$read(from)?;)?
                $(value.$check().map_err(|_| DecodeError::Other("invalid"))?;)?
                Ok(value)
            }
        })*
    };};
}
pub(crate) use structs;

/// Encodes each enum as a variant's number, then its fields. A number that is listed twice is read
/// as the first of its variants. Variants after `except` have no positional encoding.
macro_rules! enums {
    ($($name:ident {
        $($number:literal => $variant:ident
            $(($only:ident: $only_type:ty))? $({ $($field:ident: $type:ty),* $(,)? })?),* $(,)?
    } $(except $($absent:ident),+)?;)*) => {const _: () = {
        use bincode::error::{DecodeError, EncodeError};
        use bincode::{de::Decoder, enc::Encoder};
        $(impl $crate::wire::codec::Wire for $name {
            fn write(&self, to: &mut impl Encoder) -> Result<(), EncodeError> {
                match self {
                    $(Self::$variant $(($only))? $({ $($field),* })? => {
                        u32::write(&$number, to)?;
                        $(<$only_type>::write($only, to)?;)?
                        $($(<$type>::write($field, to)?;)*)?
                        Ok(())
                    })*
                    $($(Self::$absent { .. })|+ => Err(EncodeError::Other("no such kind")),)?
                }
            }

            #[allow(unreachable_patterns, reason = "variants may share a number")]
            fn read(from: &mut impl Decoder) -> Result<Self, DecodeError> {
                match u32::read(from)? {
                    $($number => Ok(Self::$variant
                        $((<$only_type>::read(from)?))? $({ $($field: <$type>::read(from)?),* })?
                    ),)*
                    _ => Err(DecodeError::Other("unknown variant")),
                }
            }
        })*
    };};
}
pub(super) use enums;

macro_rules! primitives {
    ($($type:ty),*) => {$(
        impl Wire for $type {
            fn write(&self, to: &mut impl Encoder) -> Result<(), EncodeError> {
                self.encode(to)
            }

            fn read(from: &mut impl Decoder) -> Result<Self, DecodeError> {
                Decode::decode(from)
            }
        }
    )*};
}
primitives!(bool, i8, u16, u32, u64, [u8; 8], [u8; 16], Vec<u8>, String);
primitives!(Range<u32>, Duration, SocketAddr);

/// For the types of `kvferry-transports` whose fields are private. They exist to be sent, so their
/// serde derives are their wire format, which the golden files pin.
macro_rules! through_serde {
    ($($type:ty),*) => {$(
        impl Wire for $type {
            fn write(&self, to: &mut impl Encoder) -> Result<(), EncodeError> {
                Compat(self).encode(to)
            }

            fn read(from: &mut impl Decoder) -> Result<Self, DecodeError> {
                Decode::decode(from).map(|Compat(value)| value)
            }
        }
    )*};
}
through_serde!(Export, Invitation, IpcExport, ProcessIdentity);

impl<T: Wire> Wire for Arc<T> {
    fn write(&self, to: &mut impl Encoder) -> Result<(), EncodeError> {
        T::write(self, to)
    }

    fn read(from: &mut impl Decoder) -> Result<Self, DecodeError> {
        T::read(from).map(Self::new)
    }
}

impl<T: Wire> Wire for Option<T> {
    fn write(&self, to: &mut impl Encoder) -> Result<(), EncodeError> {
        self.as_ref().map(Adapter).encode(to)
    }

    fn read(from: &mut impl Decoder) -> Result<Self, DecodeError> {
        Ok(Option::decode(from)?.map(|Adapter(value)| value))
    }
}

impl<T: Wire, E: Wire> Wire for Result<T, E> {
    fn write(&self, to: &mut impl Encoder) -> Result<(), EncodeError> {
        self.as_ref().map(Adapter).map_err(Adapter).encode(to)
    }

    fn read(from: &mut impl Decoder) -> Result<Self, DecodeError> {
        Ok(Result::decode(from)?.map(|Adapter(value)| value).map_err(|Adapter(error)| error))
    }
}

impl<T: Wire, const N: usize> Wire for SmallVec<[T; N]> {
    fn write(&self, to: &mut impl Encoder) -> Result<(), EncodeError> {
        write_list(self, to)
    }

    fn read(from: &mut impl Decoder) -> Result<Self, DecodeError> {
        let len = usize::decode(from)?;
        let mut items = Self::with_capacity(len.min(MAX_RESERVED_BYTES / size_of::<T>()));
        for _ in 0..len {
            items.push(T::read(from)?);
        }
        Ok(items)
    }
}

impl<T: Wire> Wire for Vec<T> {
    fn write(&self, to: &mut impl Encoder) -> Result<(), EncodeError> {
        write_list(self, to)
    }

    fn read(from: &mut impl Decoder) -> Result<Self, DecodeError> {
        SmallVec::<[T; 0]>::read(from).map(SmallVec::into_vec)
    }
}

fn write_list(items: &[impl Wire], to: &mut impl Encoder) -> Result<(), EncodeError> {
    items.len().encode(to)?;
    items.iter().try_for_each(|item| item.write(to))
}

impl Wire for KeyBytes {
    fn write(&self, to: &mut impl Encoder) -> Result<(), EncodeError> {
        self[..].encode(to)
    }

    fn read(from: &mut impl Decoder) -> Result<Self, DecodeError> {
        let len = usize::decode(from)?;
        from.claim_bytes_read(len)?;
        let bytes = from.reader().peek_read(len).map(Self::from_slice);
        let bytes = bytes.ok_or(DecodeError::UnexpectedEnd { additional: len })?;
        from.reader().consume(len);
        Ok(bytes)
    }
}

impl Wire for RequestId {
    fn write(&self, to: &mut impl Encoder) -> Result<(), EncodeError> {
        self.as_str().encode(to)
    }

    fn read(from: &mut impl Decoder) -> Result<Self, DecodeError> {
        let bytes = KeyBytes::read(from)?;
        str::from_utf8(&bytes).map(Self::new).map_err(|inner| DecodeError::Utf8 { inner })
    }
}
