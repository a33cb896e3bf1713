//! Turns the rows of the table into types.

macro_rules! operations {
    ($(
        #[doc = $doc:literal]
        $wire:literal $access:ident $right:ident: $name:ident { $($field:ident: $type:ty),* } -> $reply:ty,
        safe_to_repeat: $repeat:expr,
        validate: { $($checked:ident: $rule:expr),* };
    )*) => {
        /// Any request.
        #[derive(Clone, Debug, Serialize, Deserialize)]
        pub enum Operation { $(#[serde(rename = $wire)] $name($name),)* }

        /// The reply to the operation of the same name.
        #[derive(Clone, Debug, Serialize, Deserialize)]
        pub enum Reply { $(#[serde(rename = $wire)] $name($reply),)* }

        impl Operation {
            /// Every row.
            pub const TABLE: &[Row] = &[$($name::ROW),*];

            /// Its row.
            pub fn row(&self) -> Row {
                match self { $(Self::$name(_) => $name::ROW,)* }
            }

            /// Whether making it twice is the same as making it once. If not, a second try needs an idempotency key.
            pub fn is_safe_to_repeat(&self) -> bool {
                match self { $(Self::$name(request) => $repeat(request),)* }
            }

            /// Holds a request from another process to the `limits` that an SDK in this one would have kept to.
            pub fn validate(&self, limits: &Limits) -> Result<()> {
                match self {
                    // With no `..` in the pattern, a row that leaves a field without a rule does not compile.
                    $(Self::$name($name { $($checked),* }) => { $($rule($checked, limits)?;)* })*
                }
                Ok(())
            }
        }

        $(
            #[doc = $doc]
            #[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
            #[serde(deny_unknown_fields)]
            pub struct $name { $(pub $field: $type,)* }

            impl From<$name> for Operation {
                fn from(request: $name) -> Self {
                    Self::$name(request)
                }
            }

            impl Request for $name {
                type Reply = $reply;

                const ROW: Row = Row {
                    name: $wire,
                    summary: $doc.trim_ascii(),
                    right: Right::$right,
                    writes: operations!(@$access),
                    request: Self::json_schema,
                    reply: SchemaGenerator::subschema_for::<$reply>,
                };

                fn reply(reply: Reply) -> Option<$reply> {
                    if let Reply::$name(reply) = reply { Some(reply) } else { None }
                }
            }
        )*
    };
    (@reads) => { false };
    (@writes) => { true };
}

pub(crate) use operations;
