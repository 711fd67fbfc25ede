use proptest::prelude::*;

use super::*;

fn mapping(start: u64, end: u64, binary: u32) -> Mapping {
    Mapping { start, end, offset: 0, binary: BinaryId(binary) }
}

fn binary_at(spaces: &AddressSpaces, tid: u32, moment: Moment, address: u64) -> Option<u32> {
    let view = spaces.views(tid, moment..=moment).next()?;
    spaces.locate(view, RunAddress(address)).ok().map(|location| location.binary.0)
}

#[test]
fn a_child_keeps_what_it_was_forked_with_until_it_execs() {
    let mut builder = SpacesBuilder::new();
    builder.map(Some(10), mapping(0x1000, 0x2000, 1));
    builder.now = 1;
    builder.fork(11, 10);
    builder.now = 2;
    builder.map(Some(10), mapping(0x1000, 0x2000, 2));
    builder.now = 3;
    builder.exec(11);
    builder.now = 4;
    builder.map(Some(11), mapping(0x5000, 0x6000, 3));
    let spaces = builder.finish();
    assert_eq!(binary_at(&spaces, 10, 3, 0x1800), Some(2));
    assert_eq!(binary_at(&spaces, 11, 3, 0x1800), Some(1));
    assert_eq!(binary_at(&spaces, 11, 3, 0x5000), None);
    assert_eq!(binary_at(&spaces, 11, 5, 0x1800), None);
    assert_eq!(binary_at(&spaces, 11, 5, 0x5000), Some(3));
}

#[test]
fn a_reused_pid_starts_empty() {
    let mut builder = SpacesBuilder::new();
    builder.map(Some(10), mapping(0x1000, 0x2000, 1));
    builder.exit(10, 10);
    builder.now = 5;
    builder.map(Some(10), mapping(0x3000, 0x4000, 2));
    let spaces = builder.finish();
    assert_eq!(binary_at(&spaces, 10, 4, 0x1000), Some(1));
    assert_eq!(binary_at(&spaces, 10, 6, 0x1000), None);
    assert_eq!(spaces.views(10, 0..=6).count(), 2);
}

proptest! {
    #![proptest_config(crate::seeded(256))]

    #[test]
    fn the_latest_mapping_of_an_address_wins(
        maps in prop::collection::vec((0u64..30, 1u64..12, 0u32..3), 1..20),
    ) {
        let maps: Vec<Mapping> = maps
            .into_iter()
            .map(|(start, length, binary)| Mapping { offset: start, ..mapping(start, start + length, binary) })
            .collect();
        let mut builder = SpacesBuilder::new();
        for (moment, &map) in maps.iter().enumerate() {
            builder.now = moment as Moment;
            builder.map(Some(1), map);
        }
        let spaces = builder.finish();
        for seen in 1..=maps.len() {
            for address in 0..42 {
                let latest = maps[..seen].iter().rfind(|map| (map.start..map.end).contains(&address));
                if let Some(map) = latest {
                    prop_assert_eq!(binary_at(&spaces, 1, seen as Moment, address), Some(map.binary.0));
                }
            }
        }
    }
}

#[test]
fn code_that_comes_and_goes_has_one_rival_for_each_meaning() {
    let mut builder = SpacesBuilder::new();
    for load in 0..100 {
        builder.now = load;
        builder.map(Some(10), mapping(0x1000, 0x2000, load % 2));
    }
    builder.fork(11, 10);
    builder.fork(12, 10);
    let spaces = builder.finish();
    let view = |tid| spaces.views(tid, 0..=100).next().unwrap();
    assert_eq!(spaces.rivals(view(10), RunAddress(0x1000)).len(), 2);
    assert!(spaces.are_alike(view(11), view(12)) && !spaces.are_alike(view(10), view(11)));
}
