use std::ops::Range;

use bytes::Bytes;
use http::header::CONTENT_LENGTH;
use http::{Request, Uri};
use serde::Deserialize;
use serde_json::value::RawValue;
use tower_leeway_core::BoxError;

use crate::estimate::model_in_path;

#[derive(Deserialize)]
struct Named<'a> {
    #[serde(borrow)]
    model: &'a RawValue,
}

/// Where `part`, which is a slice of `whole`, lies in it.
fn span(whole: &[u8], part: &[u8]) -> Range<usize> {
    let start = part.as_ptr().addr() - whole.as_ptr().addr();
    start..start + part.len()
}

/// Makes a request ask for another model, in its path or else in its body. No other byte changes.
///
/// It fails if the body does not name its model exactly once.
pub fn rename_model(request: &mut Request<Bytes>, name: &str) -> Result<(), BoxError> {
    let splice = |whole: &[u8], old: &str, new: &[u8]| {
        let span = span(whole, old.as_bytes());
        [&whole[..span.start], new, &whole[span.end..]].concat()
    };
    if let Some(target) = request.uri().path_and_query()
        && let Some(old) = model_in_path(target.path())
    {
        let target = splice(target.as_str().as_bytes(), old, name.as_bytes());
        *request.uri_mut() = Uri::try_from(target)?;
        return Ok(());
    }
    let body = request.body();
    let Named { model } =
        serde_json::from_slice(body).map_err(|_| "the body must name its model exactly once")?;
    *request.body_mut() = splice(body, model.get(), &serde_json::to_vec(name)?).into();
    request.headers_mut().remove(CONTENT_LENGTH);
    Ok(())
}
