//! The CSV files, in TensorRT-LLM's format.

use std::path::Path;

use crate::rank::{BLOCK_BYTES, Setup, Way, on_every_way};

const HEADER: &str = "RequestID,RequestInfo,Preparation,Preprocess,Transmissions,Postprocess";
const GROUP: &str = ",Delay,Duration,Bandwidth(Gbps)";

on_every_way!(the_five_intervals_add_up_to_the_outcomes_duration);

fn read(path: &Path) -> (String, Vec<(String, Vec<f64>)>) {
    let mut file = csv::ReaderBuilder::new().flexible(true).from_path(path).unwrap();
    let header = file.headers().unwrap().iter().collect::<Vec<_>>().join(",");
    let row = |row: csv::StringRecord| {
        (row[0].into(), row.iter().skip(1).map(|cell| cell.parse().unwrap()).collect())
    };
    (header, file.records().map(Result::unwrap).map(row).collect())
}

fn assert_close(found: f64, expected: f64) {
    assert!((found - expected).abs() <= expected * 2e-5, "{found} is not {expected}");
}

fn the_five_intervals_add_up_to_the_outcomes_duration(way: Way) {
    const ID: &str = "a \"quoted\", two-line\nid";
    let scratch = tempfile::tempdir().unwrap();
    let folder = scratch.path().join("not yet made");
    let start =
        |setup: Setup, variable| setup.start_with(&[], &[(variable, folder.to_str().unwrap())]);
    let mut sources =
        [0, 1].map(|rank| start(Setup::new(way).shard(2, 1, rank), "KVFERRY_TIME_OUTPUT_PATH"));
    let mut target = start(Setup::new(way), "TRTLLM_KVCACHE_TIME_OUTPUT_PATH");
    let addresses = sources.each_ref().map(|source| source.address);
    for (id, offered) in [(ID, 0..6), ("missing", 9..10)] {
        sources.iter_mut().for_each(|source| source.offer(id, offered.clone()));
        target.fetch(id, &addresses, 0..6);
    }
    let [first, second] = &mut sources;
    for (rank, file, peers) in
        [(first, "0_send", 1), (second, "1_send", 1), (&mut target, "0_recv", 2)]
    {
        let durations = [ID, "missing"].map(|id| (id, rank.outcome(id).duration));
        rank.run(|local| local.engine = None);
        let (header, rows) = read(&folder.join(format!("rank_{file}.csv")));
        assert_eq!((header, rows.len()), (HEADER.to_owned() + &GROUP.repeat(peers), 2));
        for (id, duration) in durations {
            let (_, cells) = rows.iter().find(|row| row.0 == id).unwrap();
            assert_eq!(cells.len(), 5 + 3 * peers);
            assert_close(cells[..5].iter().sum(), duration.as_secs_f64() * 1e3);
            for group in cells[5..].chunks(3).filter(|_| id == ID) {
                assert!(group[0] + group[1] <= cells[3] * 1.0001);
                assert_close(group[2] * group[1] * 1e6 / 8.0, (3 * BLOCK_BYTES) as f64);
            }
        }
    }
    assert_eq!(folder.read_dir().unwrap().count(), 3);
}
