//! MIG layout files, and planning what they ask for on an A30.

use crate::check;
use gpufrac_host::mig::{LayoutFile, MigGpu};
use gpufrac_policy::mig::Model;

pub fn run(input: &[u8]) {
    let read = |file: &[u8]| LayoutFile::read(file)?.select(None);
    let Ok(config) = read(input).map_err(check::error) else { return };
    for is_json in [false, true] {
        let written = config.to_file("a", is_json).unwrap();
        assert_eq!(read(written.as_bytes()).unwrap().to_file("a", is_json).unwrap(), written);
    }
    match config.plan(&[MigGpu::of_model(0, Model::named("A30").unwrap())], false) {
        // A refusal draws the card.
        Err(error) => format!("{error:#}").lines().for_each(check::error),
        Ok(changes) => {
            let slices = changes[0].target.places().map(|place| place.name.width);
            assert!(slices.sum::<u8>() <= 4);
        }
    }
}
