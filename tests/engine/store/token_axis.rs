//! Stores of context ranks, and of rows that stand for many tokens.

use std::net::SocketAddr;
use std::ops::Range;
use std::path::PathBuf;

use kvferry::{
    Blocks, Component, Dtype, Engine, Error, Model, Packing, Parallelism, Part, Pool, PoolSpec,
    Request, Retention, StoreConfig,
};

use crate::cache;
use crate::process::Process;
use crate::rank::{Local, Setup, Way, on_every_way};

on_every_way!(a_context_rank_joins_its_store_and_other_stores);

/// Each rank holds 8 tokens of a block. No block of 8 or 16 holds a whole number of rows of 3.
const HELD: u32 = 8;
const END: u32 = 203;
const CHUNK: u32 = 50;
/// The bytes of each component's row.
const ROW: u64 = 4;

fn model(row_tokens: u32) -> Model {
    let kinds = [
        ("every", Retention::Paged),
        ("rows", Retention::Compressed { tokens: row_tokens }),
        ("chunk", Retention::Chunk { tokens: CHUNK }),
    ];
    let parts = || [Part::new("x", 1, 1, Dtype::F32)];
    Model::new(
        "axis",
        1,
        kinds.map(|(name, kept)| Component::new(name, kept, [0], Packing::Row, parts())),
    )
    .unwrap()
}

/// One rank's pool, in which the prompt's block `n` lies in slot `n`.
struct Prompt {
    pool: Pool,
    /// The tokens a row, the context ranks, their interleave, and this rank.
    shape: [u32; 4],
}

impl Prompt {
    fn new(local: &Local, shape: [u32; 4], is_filled: bool) -> Self {
        let prompt =
            Self { pool: local.engine().allocate(&PoolSpec::new(32, HELD)).unwrap(), shape };
        for (name, slot, tokens) in prompt.slots() {
            let rows =
                |row: u32| tokens.get(row as usize).filter(|_| is_filled).map(|&it| it.into());
            cache::fill(&prompt.pool, name, slot, &rows).unwrap();
        }
        prompt
    }

    /// Each slot of each component, with the last token of each of its rows.
    fn slots(&self) -> Vec<(&'static str, u32, Vec<u32>)> {
        let ([row, cp, interleave, rank], span) = (self.shape, self.pool.key_tokens());
        let paged = |name, row: u32| {
            (0..END.div_ceil(span)).map(move |slot| {
                let tokens =
                    (slot * span..END.min((slot + 1) * span)).filter(|it| (it + 1) % row == 0);
                (name, slot, tokens.filter(|token| token / interleave % cp == rank).collect())
            })
        };
        let chunk = ("chunk", 0, (END / CHUNK * CHUNK..END).collect());
        paged("every", 1).chain(paged("rows", row)).chain([chunk]).collect()
    }

    fn blocks(&self, tokens: Range<u32>) -> Blocks {
        let span = self.pool.key_tokens();
        let slots = tokens.start / span..tokens.end.div_ceil(span);
        let blocks = Blocks::new(&self.pool, slots.clone().map(u32::to_le_bytes), slots);
        if tokens.end == END { blocks.component("chunk", [0]) } else { blocks }.tokens(tokens)
    }
}

fn config(setup: &Setup, [row, cp, interleave, rank]: [u32; 4]) -> kvferry::Config {
    let parallelism = Parallelism::default().context(cp, interleave);
    Setup { model: model(row), parallelism, rank, ..setup.clone() }.config()
}

fn start(way: Way, shape: [u32; 4], stored: Vec<Range<u32>>) -> (Process, SocketAddr) {
    let mut process = Process::spawn(&[], way.variables());
    let address =
        process.with((Setup::new(way), shape, stored), |local, (setup, shape, stored)| {
            let store = StoreConfig::new(HELD).host(1 << 20);
            local.engine = Some(Engine::start(config(&setup, shape).store(store)).unwrap());
            let prompt = Prompt::new(local, shape, true);
            for tokens in stored {
                assert_eq!(
                    local.engine().deposit("d", prompt.blocks(tokens)).unwrap().wait().cause,
                    None
                );
            }
            local.engine().address()
        });
    (process, address)
}

fn a_context_rank_joins_its_store_and_other_stores(way: Way) {
    for (row, cp, [theirs, ours]) in [(2, 2, [2, 8]), (3, 1, [1, 1])] {
        let whole = || Vec::from_iter(Some(0..END));
        let (_peers, addresses): (Vec<_>, Vec<_>) =
            (0..cp).map(|rank| start(way, [row, cp, theirs, rank], whole())).unzip();
        let shape = [row, cp, ours, cp - 1];
        let (mut target, _) = start(way, shape, vec![0..32, 64..144]);
        target.with((shape, addresses), |local, (shape, addresses)| {
            let prompt = Prompt::new(local, shape, false);
            local.engine().hint("r", &addresses).unwrap();
            let delivery =
                local.engine().deliver(Request::new("r").stored(), prompt.blocks(0..END));
            let outcome = delivery.unwrap().wait();
            assert_eq!((&outcome.cause, outcome.usable_tokens), (&None, END));
            let rows: usize = prompt.slots().iter().map(|(.., tokens)| tokens.len()).sum();
            assert_eq!(outcome.bytes, rows as u64 * ROW);
            let from_peers: u64 = outcome.transmissions.iter().map(|it| it.bytes).sum();
            assert!((1..outcome.bytes).contains(&from_peers), "{outcome:?}");
            for (name, slot, tokens) in prompt.slots() {
                let rows = |row: u32| tokens.get(row as usize).map(|&token| token.into());
                assert_eq!(cache::find_fault(&prompt.pool, name, slot, &rows).unwrap(), None);
            }
        });
    }
}

#[test]
fn a_folder_belongs_to_one_context_rank() {
    let folder = tempfile::tempdir().unwrap();
    let mut process = Process::spawn(&[], &[]);
    let arguments = (Setup::new(Way::BuiltInTcp), folder.path().to_owned());
    process.with(arguments, |_, (setup, folder): (Setup, PathBuf)| {
        let open = |shape| {
            let store = StoreConfig::new(HELD).disk(&folder, 1 << 20);
            Engine::start(config(&setup, shape).store(store))
                .map(|it| it.shutdown(Default::default()))
        };
        open([2, 2, 2, 0]).unwrap();
        for other in [[2, 2, 2, 1], [2, 2, 4, 0], [1, 2, 2, 0]] {
            assert!(matches!(open(other), Err(Error::Disk { .. })), "{other:?}");
        }
        open([2, 2, 2, 0]).unwrap();
    });
}
