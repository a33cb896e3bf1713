//! What can be asked over HTTP. Every operation is at `/v1/operations/NAME`, and records, contracts and proofs also
//! have routes of their own, for people and models.

use axum::http::StatusCode;
use onceward::operation::{
    Act, Declare, LatestSeal, ListContracts, ListRecords, Operation, ProveConsistency, ProveInclusion, Publish,
    RecordEntries, RecordQuery, Request, Row, ShowContract, ShowRecord, ShowStability, wire,
};
use onceward::{Result, Seq};
use onceward_core::RecordId;
use onceward_core::record::{Contract, Declaration, Verb};
use schemars::{JsonSchema, Schema, SchemaGenerator};
use serde::Deserialize;
use serde::de::DeserializeOwned;

pub(crate) type Describe = Box<dyn Fn(&mut SchemaGenerator) -> Schema + Send + Sync>;
/// Makes an operation from the name in the path, and the body of a POST or the query of a GET.
type Parse = Box<dyn Fn(String, &str) -> Result<Operation> + Send + Sync>;

pub(crate) struct Route {
    pub(crate) path: String,
    /// Its name in the OpenAPI document.
    pub(crate) id: String,
    pub(crate) row: Row,
    pub(crate) success: StatusCode,
    /// It is a POST if it has a body, and otherwise a GET.
    pub(crate) body: Option<Describe>,
    pub(crate) query: Option<Describe>,
    pub(crate) parse: Parse,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Nothing {}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Range {
    /// The first entry to give.
    from: Option<u64>,
    /// How many to give at most.
    #[schemars(range(min = 1, max = 100))]
    limit: Option<usize>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Version {
    /// By default, the latest.
    version: Option<u64>,
}

impl Route {
    /// Whether it is the SDKs' way in, whose requests hold runs' values.
    pub(crate) fn is_raw(&self) -> bool {
        self.path.starts_with("/v1/operations/")
    }

    fn new(path: String, row: Row, parse: impl Fn(String, &str) -> Result<Operation> + Send + Sync + 'static) -> Self {
        Self {
            path,
            id: row.name.to_owned(),
            row,
            success: StatusCode::OK,
            body: None,
            query: None,
            parse: Box::new(parse),
        }
    }

    fn get<Q: DeserializeOwned + JsonSchema + 'static, R: Request + 'static>(
        path: &str,
        make: fn(String, Q) -> R,
    ) -> Self {
        let parse = move |name, query: &str| Ok(make(name, read_query(query)?).into());
        Self { query: Some(Box::new(Q::json_schema)), ..Self::new(path.to_owned(), R::ROW, parse) }
    }

    fn create<B: DeserializeOwned + JsonSchema + 'static, R: Request + 'static>(path: &str, make: fn(B) -> R) -> Self {
        let route = Self::new(path.to_owned(), R::ROW, move |_, body| Ok(make(wire::parse(body)?).into()));
        Self { success: StatusCode::CREATED, body: Some(Box::new(SchemaGenerator::subschema_for::<B>)), ..route }
    }

    fn action(verb: Verb) -> Self {
        let parse =
            move |id, body: &str| Ok(Act { record: RecordId(id), action: wire::named(verb.word(), body)? }.into());
        let mut route = Self::new(format!("/v1/records/{{id}}/{verb}"), Act::ROW, parse);
        (route.id, route.row.summary) = (format!("{verb}_record"), verb.summary());
        Self { body: Some(Box::new(move |generator| verb.schema(generator))), ..route }
    }

    fn operation(row: Row) -> Self {
        let route = Self::new(format!("/v1/operations/{}", row.name), row, move |_, body| wire::named(row.name, body));
        Self { id: format!("operation_{}", row.name), body: Some(Box::new(row.request)), ..route }
    }
}

pub(crate) fn all() -> Vec<Route> {
    let mut routes = vec![
        Route::get("/v1/records", |_, query: RecordQuery| ListRecords { query }),
        Route::create("/v1/records", |declaration: Declaration| Declare { declaration }),
        Route::get("/v1/records/{id}", |id, Nothing {}| ShowRecord { record: RecordId(id) }),
        Route::get("/v1/records/{id}/entries", |id, Range { from, limit }| RecordEntries {
            record: RecordId(id),
            from: from.map(Seq),
            limit,
        }),
        Route::get("/v1/contracts", |_, page: ListContracts| page),
        Route::create("/v1/contracts", |contract: Contract| Publish { contract }),
        Route::get("/v1/contracts/{name}", |name, Version { version }| ShowContract { name, version }),
        Route::get("/v1/status", |_, query: ShowStability| query),
        Route::get("/v1/seal", |_, Nothing {}| LatestSeal {}),
        Route::get("/v1/proofs/inclusion", |_, query: ProveInclusion| query),
        Route::get("/v1/proofs/consistency", |_, query: ProveConsistency| query),
    ];
    routes.extend(Verb::ALL.iter().copied().map(Route::action));
    routes.extend(Operation::TABLE.iter().copied().map(Route::operation));
    routes
}

/// A parameter with no value is taken to be left out.
pub(crate) fn read_query<Q: DeserializeOwned>(query: &str) -> Result<Q> {
    let given: Vec<_> =
        query.split('&').filter(|pair| pair.split_once('=').is_none_or(|(_, it)| !it.is_empty())).collect();
    let given = given.join("&");
    let reader = serde_urlencoded::Deserializer::new(form_urlencoded::parse(given.as_bytes()));
    serde_path_to_error::deserialize(reader).map_err(|error| wire::at_field(&error, 0))
}
