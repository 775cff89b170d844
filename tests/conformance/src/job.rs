//! One call and its operands, apart from any backend.

use moeity_core::{Faults, Shape, Spec};

use crate::calls::Call;
use crate::context::{Checked, Stop};
use crate::tensor::Tensor;

/// What every output holds before the call. It is a NaN in no type, and never a valid index.
pub const UNWRITTEN: u8 = 0xa5;

/// What a call may do to an operand.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Input,
    /// Written with the reference's bits, or with any NaN for a NaN.
    Computed,
    /// Written with the reference's bytes.
    Moved,
    /// Written with anything.
    Unspecified,
}

#[derive(Clone, Debug)]
pub struct Operand {
    pub name: &'static str,
    pub tensor: Tensor,
    pub role: Role,
    /// Whether the call takes rows with gaps between them.
    pub strided: bool,
}

/// Where operands lie in their allocations.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Placement {
    /// Aligned and contiguous.
    Dense,
    /// Aligned, with each row padded to the next multiple of 16 bytes beyond it.
    Padded,
    /// From an odd element, with an odd gap after each row.
    Odd,
    /// Each operand in its own way, drawn from this seed.
    Mixed(u8),
}

#[derive(Clone, Debug)]
pub struct Job {
    pub spec: Spec,
    pub call: Call,
    pub operands: Vec<Operand>,
    pub placement: Placement,
    pub with_status: bool,
}

impl Job {
    pub fn new(spec: Spec, call: Call) -> Self {
        Self { spec, call, operands: Vec::new(), placement: Placement::Dense, with_status: true }
    }

    pub fn placed(self, placement: Placement) -> Self {
        Self { placement, ..self }
    }

    pub fn with_status(self, with_status: bool) -> Self {
        Self { with_status, ..self }
    }

    /// Adds an operand, or replaces the one of that name.
    pub fn operand(mut self, operand: Operand) -> Self {
        self.operands.retain(|other| other.name != operand.name);
        self.operands.push(operand);
        self
    }

    pub fn input(self, name: &'static str, tensor: Tensor) -> Self {
        self.operand(Operand { name, tensor, role: Role::Input, strided: false })
    }

    pub fn input_if(self, name: &'static str, tensor: Option<Tensor>) -> Self {
        tensor.into_iter().fold(self, |job, tensor| job.input(name, tensor))
    }

    pub fn input_rows(self, name: &'static str, tensor: Tensor) -> Self {
        self.operand(Operand { name, tensor, role: Role::Input, strided: true })
    }

    pub fn output(self, name: &'static str, shape: Shape) -> Self {
        let tensor = Tensor::filled(shape, UNWRITTEN);
        self.operand(Operand { name, tensor, role: Role::Computed, strided: false })
    }

    pub fn output_rows(self, name: &'static str, shape: Shape, role: Role) -> Self {
        let tensor = Tensor::filled(shape, UNWRITTEN);
        self.operand(Operand { name, tensor, role, strided: true })
    }

    pub fn find(&self, name: &str) -> Option<&Tensor> {
        self.operands.iter().find(|operand| operand.name == name).map(|operand| &operand.tensor)
    }

    pub fn get(&self, name: &str) -> &Tensor {
        self.find(name).unwrap_or_else(|| panic!("the job has no `{name}`"))
    }
}

/// What a job left behind.
#[derive(Clone, Debug)]
pub struct Outcome {
    pub outputs: Vec<Operand>,
    pub faults: Faults,
}

impl Outcome {
    pub fn get(&self, name: &str) -> &Tensor {
        let output = self.outputs.iter().find(|output| output.name == name);
        &output.unwrap_or_else(|| panic!("the job wrote no `{name}`")).tensor
    }

    pub fn same_as(&self, other: &Self, whose: &str) -> Checked {
        for Operand { name, tensor, role, .. } in &self.outputs {
            if *role == Role::Unspecified {
                continue;
            }
            if let Some(difference) =
                tensor.difference(other.get(name), whose, *role == Role::Moved)
            {
                return Err(Stop::failed(format!("`{name}`{difference}")));
            }
        }
        match (self.faults, other.faults) {
            (ours, theirs) if ours == theirs => Ok(()),
            (ours, theirs) => {
                Err(Stop::failed(format!("the status has {ours}, but {whose} has {theirs}")))
            }
        }
    }
}

/// Fails unless two results of one name have the same bits.
pub fn same(name: &str, found: &Tensor, expected: &Tensor, whose: &str) -> Checked {
    match found.difference(expected, whose, false) {
        None => Ok(()),
        Some(difference) => Err(Stop::failed(format!("`{name}`{difference}"))),
    }
}
