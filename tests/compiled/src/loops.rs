//! Finds the loops of a listing.

use std::collections::HashMap;

/// The lines from each backward branch's target to that branch.
pub fn loops<'a>(lines: &'a [&'a str]) -> Vec<&'a [&'a str]> {
    let mut places = HashMap::new();
    let (mut found, mut start) = (Vec::new(), None);
    for (index, line) in lines.iter().enumerate() {
        // nvdisasm names a label. llvm-objdump gives each instruction's address, and a target's offset in the kernel.
        let address = line
            .split_once("// ")
            .and_then(|(_, rest)| u64::from_str_radix(rest.split_once(':')?.0, 16).ok());
        let place = match address {
            Some(address) => Some(format!("{:x}", address - *start.get_or_insert(address))),
            None => line.strip_suffix(':').map(String::from),
        };
        places.extend(place.map(|place| (place, index)));
        let label = line
            .split_once("`(")
            .filter(|it| it.0.contains("BRA"))
            .and_then(|it| it.1.split_once(')'));
        let offset = line.split_once("+0x").and_then(|it| it.1.split_once('>'));
        let first = label.or(offset).and_then(|(target, _)| places.get(target));
        found.extend(first.map(|&first| &lines[first..=index]));
    }
    found
}
