//! Structs that are declared once in Rust and have a generated C++ twin.

use std::fmt::Write;
use std::marker::PhantomData;

use moeity_core::ops::Address;

/// A type that has the same bytes on the device.
pub(crate) trait Twin: Copy {
    /// The C++ type.
    fn name() -> String;

    /// Writes the value to the start of `bytes`, and leaves padding alone.
    fn store(&self, bytes: &mut [u8]);

    /// Lists where device pointers lie in a value that starts at `offset`.
    fn find_pointers(_offset: usize, _found: &mut Vec<usize>) {}
}

macro_rules! scalars {
    ($($rust:ty => $name:literal),*) => {$(
        impl Twin for $rust {
            fn name() -> String {
                $name.into()
            }

            fn store(&self, bytes: &mut [u8]) {
                bytes[..size_of::<Self>()].copy_from_slice(bytemuck::bytes_of(self));
            }
        }
    )*};
}

scalars!(bool => "bool", u8 => "u8", u32 => "u32", u64 => "u64", f32 => "float");

/// A device pointer. It is null where there is nothing to point at.
#[derive(Clone, Copy, Default)]
#[repr(transparent)]
pub(crate) struct Pointer<T>(u64, PhantomData<T>);

impl<T> From<Address> for Pointer<T> {
    fn from(address: Address) -> Self {
        Self(address.0, PhantomData)
    }
}

impl<T> From<Option<Address>> for Pointer<T> {
    fn from(address: Option<Address>) -> Self {
        address.unwrap_or(Address(0)).into()
    }
}

impl<T> Pointer<T> {
    /// Null if there are no elements, whose address may be anything.
    pub fn to(address: impl Into<Option<Address>>, elements: usize) -> Self {
        address.into().filter(|_| elements > 0).into()
    }
}

impl<T: Twin> Twin for Pointer<T> {
    fn name() -> String {
        format!("Global<{}>", T::name())
    }

    fn store(&self, bytes: &mut [u8]) {
        self.0.store(bytes);
    }

    fn find_pointers(offset: usize, found: &mut Vec<usize>) {
        found.push(offset);
    }
}

/// A C++ struct with the given `(type, name, offset)` fields, which does not compile if the
/// device's compiler lays it out otherwise.
pub(crate) fn declare(name: &str, size: usize, fields: &[(String, &str, usize)]) -> String {
    let mut text = format!("struct {name} {{\n");
    for (kind, field, _) in fields {
        let _ = writeln!(text, "    {kind} {field};");
    }
    let _ = writeln!(text, "}};\nstatic_assert(sizeof({name}) == {size}, \"as in Rust\");");
    for (_, field, offset) in fields {
        let _ = writeln!(
            text,
            "static_assert(MO_OFFSET({name}, {field}) == {offset}, \"as in Rust\");"
        );
    }
    text
}

/// Declares structs, each after those that it holds, and `declarations()`, their C++.
macro_rules! twins {
    ($($(#[$doc:meta])* struct $name:ident { $($(#[$field_doc:meta])* $field:ident: $kind:ty,)* })*) => {
        $(
            $(#[$doc])*
            #[derive(Clone, Copy, Default)]
            #[repr(C)]
            pub(crate) struct $name {
                $($(#[$field_doc])* pub $field: $kind,)*
            }

            impl $crate::twin::Twin for $name {
                fn name() -> String {
                    stringify!($name).into()
                }

                fn store(&self, bytes: &mut [u8]) {
                    $(self.$field.store(&mut bytes[std::mem::offset_of!(Self, $field)..]);)*
                }

                fn find_pointers(offset: usize, found: &mut Vec<usize>) {
                    $(<$kind>::find_pointers(offset + std::mem::offset_of!(Self, $field), found);)*
                }
            }
        )*

        pub(crate) fn declarations() -> String {
            [$($crate::twin::declare(
                stringify!($name),
                size_of::<$name>(),
                &[$((<$kind>::name(), stringify!($field), std::mem::offset_of!($name, $field))),*],
            )),*]
            .concat()
        }
    };
}
pub(crate) use twins;
