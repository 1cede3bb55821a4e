//! Reads golden bytes, a name and its bytes in hex on each line. `??` stands for a random byte.
//!
//! Each crate's tests use this one file, through a link where a package would otherwise lack it.

#![allow(dead_code, unused_imports, unused_macros, reason = "no crate uses all of it")]

use std::collections::BTreeMap;

pub(crate) struct Golden {
    lines: BTreeMap<&'static str, Vec<Option<u8>>>,
    unchecked: Vec<&'static str>,
    faults: Vec<String>,
}

impl Golden {
    pub(crate) fn new(text: &'static str) -> Self {
        let lines = text.lines().filter(|line| !line.is_empty() && !line.starts_with('#'));
        let mut golden = Self { lines: BTreeMap::new(), unchecked: Vec::new(), faults: Vec::new() };
        for (name, hex) in lines.map(|line| line.split_once(' ').unwrap()) {
            let hex = hex.replace(' ', "");
            let byte = |pair: &str| (pair != "??").then(|| u8::from_str_radix(pair, 16).unwrap());
            let bytes = (0..hex.len()).step_by(2).map(|at| byte(&hex[at..at + 2]));
            assert!(golden.lines.insert(name, bytes.collect()).is_none(), "two lines are {name}");
            golden.unchecked.push(name);
        }
        golden
    }

    /// What an earlier release sent, with zeros for random bytes.
    pub(crate) fn bytes(&mut self, name: &str) -> Vec<u8> {
        self.unchecked.retain(|other| *other != name);
        let line = self.lines.get(name).unwrap_or_else(|| panic!("no line is {name}"));
        line.iter().map(|byte| byte.unwrap_or(0)).collect()
    }

    /// Whether this release wrote the same. If not, [`finish`](Self::finish) shows what it wrote.
    pub(crate) fn compare(&mut self, name: &str, written: &[u8]) -> bool {
        self.unchecked.retain(|other| *other != name);
        let same = self.lines.get(name).is_some_and(|line| {
            let fits = |(golden, &byte): (&Option<u8>, &u8)| golden.is_none_or(|it| it == byte);
            line.len() == written.len() && line.iter().zip(written).all(fits)
        });
        if !same {
            let hex: String = written.iter().map(|byte| format!("{byte:02x}")).collect();
            self.faults.push(format!("{name} {hex}"));
        }
        same
    }

    #[track_caller]
    pub(crate) fn finish(self) {
        let faults = self.faults.join("\n");
        assert!(faults.is_empty(), "these are new or changed; a line may only be added:\n{faults}");
        assert!(self.unchecked.is_empty(), "these are no longer checked: {:?}", self.unchecked);
    }
}

/// A named value of each variant of an enum. It does not compile with a variant left out.
macro_rules! every_variant {
    ($kind:ident { $($variant:ident $(($($values:tt)*))? $({$($fields:tt)*})?),* $(,)? }) => {{
        let _exhaustive = |value: $kind| match value { $($kind::$variant { .. } => {})* };
        [$((
            concat!(stringify!($kind), "::", stringify!($variant)),
            $kind::$variant $(($($values)*))? $({$($fields)*})?,
        )),*]
    }};
}
pub(crate) use every_variant;
