//! The names that a kernel declares, and the operands of its instructions.

use std::collections::{HashMap, VecDeque};

use crate::Result;
use crate::memory::{Address, Space};
use crate::registers::{Register, SPECIAL, Source};

pub struct Names {
    /// The outermost holds the special registers, the parameter and the dynamic shared memory.
    scopes: Vec<HashMap<String, Source>>,
    registers: usize,
}

impl Names {
    /// Each of `variables` lies at the start of its state space.
    pub fn new<'a>(variables: impl Iterator<Item = &'a str>) -> Self {
        let mut names = Self { scopes: vec![HashMap::new()], registers: 0 };
        SPECIAL.into_iter().for_each(|name| names.add(name.into()));
        names.scopes[0].extend(variables.map(|name| (name.into(), Source::constant(0))));
        names
    }

    pub fn registers(&self) -> usize {
        self.registers
    }

    pub fn open_scope(&mut self) {
        self.scopes.push(HashMap::new());
    }

    /// Returns whether the kernel goes on.
    pub fn close_scope(&mut self) -> bool {
        self.scopes.pop();
        self.scopes.len() > 1
    }

    /// Takes what follows `.reg`, such as `.b32 %r<9>` or `.b16 low, high`.
    pub fn declare(&mut self, declaration: &str) -> Result {
        for name in declaration.split([' ', ',']).filter(|it| !it.is_empty()).skip(1) {
            match name.strip_suffix('>').and_then(|name| name.split_once('<')) {
                Some((stem, count)) => {
                    (0..number(count)?).for_each(|index| self.add(format!("{stem}{index}")));
                }
                None => self.add(name.into()),
            }
        }
        Ok(())
    }

    fn add(&mut self, name: String) {
        let scope = self.scopes.last_mut().expect("the outermost stays open");
        scope.insert(name, Source::Register(Register(self.registers)));
        self.registers += 1;
    }

    pub fn source(&self, text: &str) -> Result<Source> {
        let named = self.scopes.iter().rev().find_map(|scope| scope.get(text));
        named.map_or_else(|| number(text).map(Source::constant), |source| Ok(source.clone()))
    }

    fn target(&self, text: &str) -> Result<Register> {
        match self.source(text)? {
            Source::Register(register) => Ok(register),
            Source::Constant(_) => Err(format!("{text} is no register")),
        }
    }
}

/// The bits of an integer, or of an f32 such as `0f3F800000`.
fn number(text: &str) -> Result<u64> {
    let digits = text.trim_start_matches('-').trim_end_matches('U');
    let value = match digits.split_at_checked(2) {
        Some(("0x" | "0X" | "0f" | "0F", hex)) => u64::from_str_radix(hex, 16),
        _ => u64::from_str_radix(digits, if digits.starts_with('0') { 8 } else { 10 }),
    };
    let value = value.map_err(|_| format!("unknown operand {text}"))?;
    Ok(if text.starts_with('-') { value.wrapping_neg() } else { value })
}

/// The operands that an instruction's decoder has not taken yet.
pub struct Operands<'a> {
    rest: VecDeque<&'a str>,
    names: &'a Names,
}

impl<'a> Operands<'a> {
    pub fn new(text: &'a str, names: &'a Names) -> Self {
        let mut in_vector = false;
        let operands = text.split(|c| {
            in_vector = (in_vector || c == '{') && c != '}';
            c == ',' && !in_vector
        });
        Self { rest: operands.map(str::trim).filter(|it| !it.is_empty()).collect(), names }
    }

    pub fn finish(self) -> Result {
        self.rest.front().map_or(Ok(()), |extra| Err(format!("unknown operand {extra}")))
    }

    pub fn peek(&self, index: usize) -> &'a str {
        self.rest.get(index).copied().unwrap_or_default()
    }

    pub fn text(&mut self) -> Result<&'a str> {
        self.rest.pop_front().ok_or_else(|| "an operand is missing".into())
    }

    pub fn source(&mut self) -> Result<Source> {
        self.names.source(self.text()?)
    }

    pub fn constant(&mut self) -> Result<u64> {
        number(self.text()?)
    }

    pub fn sources<const N: usize>(&mut self) -> Result<[Source; N]> {
        let sources: Vec<_> = (0..N).map(|_| self.source()).collect::<Result<_>>()?;
        Ok(std::array::from_fn(|index| sources[index].clone()))
    }

    pub fn target(&mut self) -> Result<Register> {
        self.names.target(self.text()?)
    }

    /// `d|p`, or `d` alone.
    pub fn target_and_predicate(&mut self) -> Result<[Register; 2]> {
        let text = self.text()?;
        let (value, predicate) = text.split_once('|').unwrap_or((text, "_"));
        Ok([self.names.target(value.trim())?, self.names.target(predicate.trim())?])
    }

    /// The elements of `{a, b}`, or one alone.
    fn elements(&mut self) -> Result<impl Iterator<Item = &'a str> + use<'a>> {
        Ok(self.text()?.trim_matches(['{', '}']).split(',').map(str::trim))
    }

    pub fn source_vector(&mut self) -> Result<Vec<Source>> {
        self.elements()?.map(|element| self.names.source(element)).collect()
    }

    pub fn target_vector(&mut self) -> Result<Vec<Register>> {
        self.elements()?.map(|element| self.names.target(element)).collect()
    }

    /// `[base]` or `[base+offset]`.
    pub fn address(&mut self, space: Space) -> Result<Address> {
        let text = self.text()?.trim_matches(['[', ']']);
        let (base, offset) = text.split_once('+').unwrap_or((text, "0"));
        Ok(Address { space, base: self.names.source(base.trim())?, offset: number(offset.trim())? })
    }
}
