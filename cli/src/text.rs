//! Wording that depends on a number.

use std::fmt::Display;

/// "1 layer", "2 layers", "2 passes".
pub fn counted(count: impl Display, noun: &str) -> String {
    let count = count.to_string();
    let ending = match &*count {
        "1" => "",
        _ if noun.ends_with('s') => "es",
        _ => "s",
    };
    format!("{count} {noun}{ending}")
}

#[cfg(test)]
mod tests {
    use super::counted;

    #[test]
    fn only_one_is_singular() {
        assert_eq!([0, 1, 11].map(|it| counted(it, "layer")), ["0 layers", "1 layer", "11 layers"]);
        assert_eq!([1, 2].map(|it| counted(it, "pass")), ["1 pass", "2 passes"]);
    }
}
