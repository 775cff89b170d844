//! From the text of a module to its kernels.

use std::collections::HashMap;
use std::fmt;

use moeity_sim::matrix::Accumulation;

use crate::instructions::{self, Action, Instruction, Kind};
use crate::operands::{Names, Operands};
use crate::{Kernel, Result};

/// A directive, a label, a brace or an instruction.
#[derive(Clone)]
pub struct Statement {
    line: usize,
    text: String,
}

impl fmt::Display for Statement {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "PTX line {} `{}`", self.line, self.text)
    }
}

fn statements(text: &str) -> Vec<Statement> {
    let lines = text.lines().map(|line| line.split_once("//").map_or(line, |(code, _)| code));
    let code = Vec::from_iter(lines).join("\n");
    let (mut rest, mut line, mut found) = (code.as_str(), 1, Vec::new());
    while let Some(start) = rest.find(|c: char| !c.is_whitespace() && c != ';') {
        let (before, from) = rest.split_at(start);
        let before_next = |end| from.find(end).unwrap_or(from.len());
        let word = from.split_whitespace().next().unwrap_or_default();
        let length = match word {
            _ if word.starts_with(['{', '}']) => 1,
            _ if word.ends_with(':') => word.len(),
            ".version" | ".target" | ".address_size" | ".file" | ".loc" => before_next('\n'),
            _ if from.starts_with(".visible .entry") => before_next('{'),
            _ => before_next(';'),
        };
        let text;
        (text, rest) = from.split_at(length);
        line += before.matches('\n').count();
        found.push(Statement { line, text: Vec::from_iter(text.split_whitespace()).join(" ") });
        line += text.matches('\n').count();
    }
    found
}

pub fn kernels(text: &str) -> Result<Vec<Kernel>> {
    let (mut statements, mut kernels) = (statements(text).into_iter(), Vec::new());
    let (mut shared, mut accumulation) = (Vec::new(), Accumulation::Hopper);
    while let Some(statement) = statements.next() {
        match Vec::from_iter(statement.text.split([' ', '(', ')']).filter(|it| !it.is_empty()))[..]
        {
            [".version" | ".file", ..] | [".address_size", "64"] => {}
            [".target", name, ..] => {
                let target = name.trim_end_matches(',').parse::<moeity_kernels::Target>();
                accumulation =
                    Accumulation::of(target.map_err(|error| format!("{statement}: {error}"))?);
            }
            // The source's constants are declared, and never read. A use is an unknown name.
            [".global", ..] => {}
            [".extern", ".shared", .., array] => shared.push(array.replace("[]", "")),
            [".visible", ".entry", name, ".param", ref rest @ ..] if !rest.contains(&".param") => {
                let parameter = rest.iter().find(|word| !word.starts_with(is_attribute));
                let parameter = parameter.and_then(|it| it.split('[').next()).unwrap_or_default();
                let names = Names::new(shared.iter().map(String::as_str).chain([parameter]));
                let kernel = body(name, accumulation, names, &mut statements);
                kernels.push(kernel.map_err(|reason| format!("{name}, {reason}"))?);
            }
            _ => return Err(format!("{statement}: unknown directive")),
        }
    }
    Ok(kernels)
}

/// Whether a word that starts so is a type or an alignment.
fn is_attribute(first: char) -> bool {
    first == '.' || first.is_ascii_digit()
}

/// Reads from a kernel's opening brace to its closing one.
fn body(
    name: &str,
    accumulation: Accumulation,
    mut names: Names,
    statements: &mut impl Iterator<Item = Statement>,
) -> Result<Kernel> {
    let (mut instructions, mut labels) = (Vec::new(), HashMap::new());
    // The labels of each table of branch targets, by the label before it.
    let (mut tables, mut latest) = (HashMap::new(), String::new());
    for statement in statements {
        let text = statement.text.as_str();
        let refuse = |reason| format!("{statement}: {reason}");
        match text.split_once(' ').unwrap_or((text, "")) {
            ("{", _) => names.open_scope(),
            ("}", _) if names.close_scope() => {}
            ("}", _) => {
                resolve(&mut instructions, &labels, &tables)?;
                let (action, kind) = (Action::Exit, Kind::Other);
                instructions.push(Instruction { guard: None, action, kind, statement });
                return Ok(Kernel {
                    name: name.into(),
                    accumulation,
                    registers: names.registers(),
                    instructions,
                });
            }
            (".pragma" | ".loc", _) => {}
            (".branchtargets", list) => _ = tables.insert(latest.clone(), list.to_owned()),
            (".reg", declaration) => names.declare(declaration).map_err(refuse)?,
            (word, _) if word.starts_with('.') => return Err(refuse("unknown directive".into())),
            (word, _) if word.ends_with(':') => {
                latest = word.replace(':', "");
                if labels.insert(latest.clone(), instructions.len()).is_some() {
                    return Err(refuse("the label is used twice".into()));
                }
            }
            _ => instructions.push(instruction(&statement, &names).map_err(refuse)?),
        }
    }
    Err("the kernel has no end".into())
}

fn instruction(statement: &Statement, names: &Names) -> Result<Instruction> {
    let (guard, text) = match statement.text.strip_prefix('@').and_then(|it| it.split_once(' ')) {
        Some((guard, text)) => {
            let predicate = names.source(guard.trim_start_matches('!'))?;
            (Some((predicate, !guard.starts_with('!'))), text)
        }
        None => (None, statement.text.as_str()),
    };
    let (opcode, operands) = text.split_once(' ').unwrap_or((text, ""));
    let mut operands = Operands::new(operands, names);
    let opcode = Vec::from_iter(opcode.split('.'));
    let action = instructions::decode(&opcode, &mut operands)?;
    operands.finish()?;
    Ok(Instruction { guard, action, kind: Kind::of(&opcode), statement: statement.clone() })
}

fn resolve(
    instructions: &mut [Instruction],
    labels: &HashMap<String, usize>,
    tables: &HashMap<String, String>,
) -> Result {
    for Instruction { action, statement, .. } in instructions {
        let unknown = || format!("{statement}: unknown label");
        let find = |label: &str| labels.get(label.trim()).copied().ok_or_else(unknown);
        match action {
            Action::Branch { label, to } => *to = find(label)?,
            Action::Switch { label, to, .. } => {
                *to = tables
                    .get(label)
                    .ok_or_else(unknown)?
                    .split(',')
                    .map(find)
                    .collect::<Result<_>>()?;
            }
            _ => {}
        }
    }
    Ok(())
}
