//! A pickle as data. Nothing is imported or called: a call is recorded as its name and arguments.
//!
//! Objects live in one list and refer to each other by index, so sharing, cycles and depth cost
//! nothing here, and no walk over them recurses further than a table is deep.

use std::collections::HashMap;
use std::io::Read;

use crate::error::Reason;

/// Each leaves at most 16 bytes behind. A 2 GB dump of tokens has about 2 million.
const MAX_INSTRUCTIONS: usize = 1 << 24;
const MAX_OBJECTS: usize = 1 << 21;
/// Longer texts are no key or name, and are skipped.
const MAX_TEXT: u64 = 128;

#[derive(Clone, Copy, Debug)]
pub(crate) enum Value {
    Number(f64),
    /// An index into [`Pickle::objects`].
    Object(usize),
    /// `None`, a boolean, bytes, a set: nothing that a load is made of.
    Other,
}

pub(super) enum Object {
    Text(String),
    /// A list or a tuple.
    List(Vec<Value>),
    /// Keys and values in turn.
    Dict(Vec<Value>),
    /// `module.name`.
    Name(String),
    Call {
        callee: Value,
        arguments: Value,
    },
    /// A reference to data outside the pickle.
    Persistent(Value),
}

pub(super) struct Pickle {
    objects: Vec<Object>,
    pub root: Value,
}

impl Pickle {
    pub fn parse(input: impl Read) -> Result<Self, Reason> {
        let pickle = Self { objects: Vec::new(), root: Value::Other };
        let mut machine =
            Machine { input, pickle, stack: Vec::new(), marks: Vec::new(), memo: HashMap::new() };
        for _ in 0..MAX_INSTRUCTIONS {
            match machine.bytes()? {
                [b'.'] => return Ok(Self { root: machine.pop()?, ..machine.pickle }),
                [opcode] => machine.execute(opcode)?,
            }
            if machine.pickle.objects.len().max(machine.memo.len()) > MAX_OBJECTS {
                return Err(format!("has a pickle of over {MAX_OBJECTS} objects"));
            }
        }
        Err(format!("has a pickle of over {MAX_INSTRUCTIONS} instructions"))
    }

    pub fn object(&self, value: Value) -> Option<&Object> {
        if let Value::Object(index) = value { self.objects.get(index) } else { None }
    }

    pub fn text(&self, value: Value) -> Option<&str> {
        if let Object::Text(text) = self.object(value)? { Some(text) } else { None }
    }

    pub fn name(&self, value: Value) -> Option<&str> {
        if let Object::Name(name) = self.object(value)? { Some(name) } else { None }
    }

    pub fn list(&self, value: Value) -> Option<&[Value]> {
        if let Object::List(items) = self.object(value)? { Some(items) } else { None }
    }
}

struct Machine<R> {
    input: R,
    pickle: Pickle,
    stack: Vec<Value>,
    marks: Vec<usize>,
    memo: HashMap<u64, Value>,
}

fn damaged(why: impl std::fmt::Display) -> Reason {
    format!("has a damaged pickle: {why}")
}

impl<R: Read> Machine<R> {
    /// The binary opcodes of protocols 2 to 5, named as in Python's `pickletools`.
    fn execute(&mut self, opcode: u8) -> Result<(), Reason> {
        let value = match opcode {
            0x80 => return self.unsigned(1).map(drop), // PROTO
            0x95 => return self.unsigned(8).map(drop), // FRAME
            b'(' => {
                self.marks.push(self.stack.len()); // MARK
                return Ok(());
            }
            b'0' | b'b' => return self.pop().map(drop), // POP, BUILD
            b'1' | 0x90 => return self.pop_marked().map(drop), // POP_MARK, ADDITEMS
            b'q' | b'r' | 0x94 => return self.remember(opcode), // BINPUT, LONG_BINPUT, MEMOIZE
            b'a' => return self.pop_many(1).and_then(|items| self.extend(items)), // APPEND
            b's' => return self.pop_many(2).and_then(|items| self.extend(items)), // SETITEM
            b'e' | b'u' => return self.pop_marked().and_then(|it| self.extend(it)), // APPENDS, SETITEMS
            b'h' => self.recall(1)?,                                                // BINGET
            b'j' => self.recall(4)?,                                                // LONG_BINGET
            b'N' | 0x88 | 0x89 | 0x8f => Value::Other, // NONE, NEWTRUE, NEWFALSE, EMPTY_SET
            0x91 => self.pop_marked().map(|_| Value::Other)?, // FROZENSET
            b'K' => Value::Number(self.unsigned(1)? as f64), // BININT1
            b'M' => Value::Number(self.unsigned(2)? as f64), // BININT2
            b'J' => Value::Number(i32::from_le_bytes(self.bytes()?).into()), // BININT
            b'G' => Value::Number(f64::from_be_bytes(self.bytes()?)), // BINFLOAT
            0x8a => Value::Number(self.long()?),       // LONG1
            0x8c | b'U' | b'C' => self.text(1)?,       // SHORT_BINUNICODE, _BINSTRING, _BINBYTES
            b'X' | b'T' | b'B' => self.text(4)?,       // BINUNICODE, BINSTRING, BINBYTES
            0x8d | 0x8e | 0x96 => self.text(8)?,       // BINUNICODE8, BINBYTES8, BYTEARRAY8
            _ => self.object(opcode).map(|object| self.add(object))?,
        };
        self.stack.push(value);
        Ok(())
    }

    fn object(&mut self, opcode: u8) -> Result<Object, Reason> {
        Ok(match opcode {
            b']' | b')' => Object::List(Vec::new()), // EMPTY_LIST, EMPTY_TUPLE
            b'}' => Object::Dict(Vec::new()),        // EMPTY_DICT
            b't' => Object::List(self.pop_marked()?), // TUPLE
            0x85..=0x87 => Object::List(self.pop_many(usize::from(opcode - 0x84))?), // TUPLE1 to 3
            b'Q' => Object::Persistent(self.pop()?), // BINPERSID
            b'c' => Object::Name(format!("{}.{}", self.line()?, self.line()?)), // GLOBAL
            0x93 => {
                let [name, module] = [self.pop()?, self.pop()?].map(|it| self.pickle.text(it)); // STACK_GLOBAL
                Object::Name(format!("{}.{}", module.unwrap_or("?"), name.unwrap_or("?")))
            }
            b'R' | 0x81 => {
                let (arguments, callee) = (self.pop()?, self.pop()?); // REDUCE, NEWOBJ
                match self.pickle.name(callee) {
                    Some("collections.OrderedDict") => Object::Dict(Vec::new()),
                    _ => Object::Call { callee, arguments },
                }
            }
            _ => return Err(damaged(format!("torch.save writes no opcode {opcode:#04x}"))),
        })
    }

    fn add(&mut self, object: Object) -> Value {
        self.pickle.objects.push(object);
        Value::Object(self.pickle.objects.len() - 1)
    }

    /// Adds to the container on top. One of a class that is not known here stays opaque.
    fn extend(&mut self, items: Vec<Value>) -> Result<(), Reason> {
        if let Value::Object(index) = self.top()?
            && let Object::List(held) | Object::Dict(held) = &mut self.pickle.objects[index]
        {
            held.extend(items);
        }
        Ok(())
    }

    fn remember(&mut self, opcode: u8) -> Result<(), Reason> {
        let key = match opcode {
            b'q' => self.unsigned(1)?,
            b'r' => self.unsigned(4)?,
            _ => self.memo.len() as u64,
        };
        self.memo.insert(key, self.top()?);
        Ok(())
    }

    fn recall(&mut self, width: usize) -> Result<Value, Reason> {
        let key = self.unsigned(width)?;
        self.memo.get(&key).copied().ok_or_else(|| damaged(format!("object {key} is unknown")))
    }

    fn top(&self) -> Result<Value, Reason> {
        self.stack.last().copied().ok_or_else(|| damaged("its stack is empty"))
    }

    fn pop(&mut self) -> Result<Value, Reason> {
        self.stack.pop().ok_or_else(|| damaged("its stack is empty"))
    }

    fn pop_many(&mut self, count: usize) -> Result<Vec<Value>, Reason> {
        let start = self.stack.len().checked_sub(count);
        Ok(self.stack.drain(start.ok_or_else(|| damaged("its stack is empty"))?..).collect())
    }

    fn pop_marked(&mut self) -> Result<Vec<Value>, Reason> {
        let count = self.marks.pop().and_then(|mark| self.stack.len().checked_sub(mark));
        self.pop_many(count.ok_or_else(|| damaged("a mark is missing"))?)
    }

    fn fill(&mut self, bytes: &mut [u8]) -> Result<(), Reason> {
        self.input.read_exact(bytes).map_err(damaged)
    }

    fn bytes<const N: usize>(&mut self) -> Result<[u8; N], Reason> {
        let mut bytes = [0; N];
        self.fill(&mut bytes).map(|()| bytes)
    }

    fn unsigned(&mut self, width: usize) -> Result<u64, Reason> {
        let mut bytes = [0; 8];
        self.fill(&mut bytes[..width]).map(|()| u64::from_le_bytes(bytes))
    }

    /// Two's complement, of up to 255 bytes.
    fn long(&mut self) -> Result<f64, Reason> {
        let mut bytes = vec![0; self.unsigned(1)? as usize];
        self.fill(&mut bytes)?;
        let sign = if bytes.last().is_some_and(|&byte| byte >= 0x80) { -1.0 } else { 0.0 };
        Ok(bytes.iter().rev().fold(sign, |sum, &byte| sum * 256.0 + f64::from(byte)))
    }

    fn text(&mut self, width: usize) -> Result<Value, Reason> {
        let length = self.unsigned(width)?;
        if length > MAX_TEXT {
            let mut text = self.input.by_ref().take(length);
            return std::io::copy(&mut text, &mut std::io::sink())
                .map(|_| Value::Other)
                .map_err(damaged);
        }
        let mut bytes = vec![0; length as usize];
        self.fill(&mut bytes)?;
        Ok(self.add(Object::Text(String::from_utf8_lossy(&bytes).into_owned())))
    }

    fn line(&mut self) -> Result<String, Reason> {
        let mut line = String::new();
        for _ in 0..MAX_TEXT {
            match self.bytes()? {
                [b'\n'] => return Ok(line),
                [byte] => line.push(byte.into()),
            }
        }
        Err(damaged("a name is too long"))
    }
}
