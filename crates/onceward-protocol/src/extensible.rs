//! Public views may gain fields, so they are `#[non_exhaustive]`, and no other crate can write one as a literal. The
//! engine writes its [`Fields`] instead: `Fields::<Signalled> { .. }.build()`.

/// A public struct that may gain fields.
#[doc(hidden)]
pub trait Extensible {
    /// An ordinary struct with the same fields.
    type Fields;
}

/// The fields of the view `T`, all of which must be given.
pub type Fields<T> = <T as Extensible>::Fields;

macro_rules! extensible {
    ($(#[$meta:meta])* pub struct $name:ident { $($(#[$field_meta:meta])* pub $field:ident: $type:ty,)* }) => {
        $(#[$meta])*
        #[non_exhaustive]
        pub struct $name { $($(#[$field_meta])* pub $field: $type,)* }

        const _: () = {
            pub struct Fields { $(pub $field: $type,)* }

            impl $crate::Extensible for $name {
                type Fields = Fields;
            }

            impl Fields {
                pub fn build(self) -> $name {
                    $name { $($field: self.$field),* }
                }
            }
        };
    };
}

pub(crate) use extensible;
