//! One pass over a request's JSON, building no tree. The formats differ in shape but agree in
//! their field names, so one table of names serves them all.

use std::fmt;

use serde::de::{DeserializeSeed, Deserializer, IgnoredAny, MapAccess, SeqAccess, Visitor};
use tower_leeway_core::Key;

/// OpenAI's price for a typical image. A file or a sound is taken at the same, until settled.
const ATTACHMENT_TOKENS: u64 = 765;
/// The framing of a message or a part.
const OBJECT_TOKENS: u64 = 3;
const LONGEST_MODEL_NAME: usize = 256;

#[derive(Default)]
pub(crate) struct Findings {
    pub(crate) model: Option<String>,
    pub(crate) quarter_tokens: u64,
    pub(crate) cap: u64,
    pub(crate) answers: u64,
    pub(crate) previous: Option<Key>,
    pub(crate) conversation: Option<Key>,
    pub(crate) in_background: bool,
}

/// What a value is, by where it stands.
#[derive(Clone, Copy, PartialEq)]
enum Role {
    Settings,
    Content,
    /// Tools and schemas, whose keys the model reads too.
    Schema,
    /// Text, unless it is base64.
    Data,
    Attachment,
    Model,
    Cap,
    Answers,
    Previous,
    Conversation,
    Background,
    Ignored,
}

impl Role {
    fn of_field(self, name: &str) -> Self {
        match (self, name) {
            (Self::Settings, "model") => Self::Model,
            (
                Self::Settings,
                "messages" | "input" | "prompt" | "suffix" | "system" | "instructions" | "contents"
                | "content" | "systemInstruction" | "system_instruction" | "texts" | "documents"
                | "prediction",
            ) => Self::Content,
            (
                Self::Settings,
                "tools" | "functions" | "toolConfig" | "response_format" | "text"
                | "responseSchema" | "response_schema",
            ) => Self::Schema,
            (
                Self::Settings,
                "generationConfig" | "generation_config" | "inferenceConfig" | "requests",
            ) => Self::Settings,
            (
                Self::Settings,
                "max_tokens"
                | "max_completion_tokens"
                | "max_output_tokens"
                | "maxOutputTokens"
                | "maxTokens",
            ) => Self::Cap,
            (Self::Settings, "n" | "best_of" | "candidateCount" | "candidate_count") => {
                Self::Answers
            }
            (Self::Settings, "previous_response_id") => Self::Previous,
            (Self::Settings, "conversation") | (Self::Conversation, "id") => Self::Conversation,
            (Self::Settings, "background") => Self::Background,
            (Self::Content | Self::Data, _) => match name {
                "image_url" | "input_audio" | "inline_data" | "inlineData" | "file_data"
                | "fileData" | "file_id" | "file_url" | "url" => Self::Attachment,
                "data" | "bytes" | "result" => Self::Data,
                "input" | "args" | "response" => Self::Schema,
                "role" | "type" | "id" | "cache_control" | "media_type" | "detail"
                | "signature" | "encrypted_content" | "thoughtSignature" | "thought_signature" => {
                    Self::Ignored
                }
                _ => Self::Content,
            },
            (Self::Schema, _) => Self::Schema,
            _ => Self::Ignored,
        }
    }
}

/// Reads a body that is a JSON object. `count` gives a text's length in quarter tokens.
pub(crate) fn walk(body: &[u8], count: &dyn Fn(&str) -> u64) -> Option<Findings> {
    let mut findings = Findings::default();
    let walker = Walker { role: Role::Settings, findings: &mut findings, count };
    serde_json::Deserializer::from_slice(body).deserialize_map(walker).ok()?;
    Some(findings)
}

struct Walker<'a> {
    role: Role,
    findings: &'a mut Findings,
    count: &'a dyn Fn(&str) -> u64,
}

impl Walker<'_> {
    fn child(&mut self, role: Role) -> Walker<'_> {
        Walker { role, findings: self.findings, count: self.count }
    }

    fn add_quarters(&mut self, quarters: u64) {
        self.findings.quarter_tokens = self.findings.quarter_tokens.saturating_add(quarters);
    }

    fn add_tokens(&mut self, tokens: u64) {
        self.add_quarters(4 * tokens);
    }
}

fn is_base64(text: &str) -> bool {
    text.len() >= 64
        && text.bytes().take(64).all(|byte| byte.is_ascii_alphanumeric() || b"+/-_".contains(&byte))
}

impl<'de> DeserializeSeed<'de> for Walker<'_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(mut self, value: D) -> Result<(), D::Error> {
        match self.role {
            Role::Ignored => value.deserialize_ignored_any(IgnoredAny).map(drop),
            Role::Attachment => {
                let is_present =
                    <Option<IgnoredAny> as serde::Deserialize>::deserialize(value)?.is_some();
                self.add_tokens(if is_present { ATTACHMENT_TOKENS } else { 0 });
                Ok(())
            }
            _ => value.deserialize_any(self),
        }
    }
}

impl<'de> Visitor<'de> for Walker<'_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("JSON")
    }

    fn visit_str<E>(mut self, text: &str) -> Result<(), E> {
        let is_data_url = || {
            text.strip_prefix("data:")
                .and_then(|rest| rest.get(..64))
                .is_some_and(|start| start.contains(";base64,"))
        };
        match self.role {
            Role::Data if is_base64(text) => self.add_tokens(ATTACHMENT_TOKENS),
            Role::Content | Role::Schema | Role::Data if is_data_url() => {
                self.add_tokens(ATTACHMENT_TOKENS)
            }
            Role::Content | Role::Schema | Role::Data => self.add_quarters((self.count)(text)),
            Role::Model if text.len() <= LONGEST_MODEL_NAME => {
                self.findings.model = Some(text.to_owned())
            }
            Role::Previous => self.findings.previous = Some(Key::of(text)),
            Role::Conversation => self.findings.conversation = Some(Key::of(text)),
            _ => {}
        }
        Ok(())
    }

    fn visit_u64<E>(mut self, number: u64) -> Result<(), E> {
        match self.role {
            Role::Cap => self.findings.cap = self.findings.cap.max(number),
            Role::Answers => self.findings.answers = self.findings.answers.max(number),
            // A prompt may be given as token ids.
            Role::Content | Role::Schema => self.add_tokens(1),
            _ => {}
        }
        Ok(())
    }

    fn visit_i64<E: serde::de::Error>(self, number: i64) -> Result<(), E> {
        self.visit_u64(number.try_into().unwrap_or(0))
    }

    fn visit_f64<E: serde::de::Error>(self, number: f64) -> Result<(), E> {
        self.visit_u64(number as u64)
    }

    fn visit_bool<E>(self, value: bool) -> Result<(), E> {
        self.findings.in_background |= value && self.role == Role::Background;
        Ok(())
    }

    fn visit_unit<E>(self) -> Result<(), E> {
        Ok(())
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut items: A) -> Result<(), A::Error> {
        while items.next_element_seed(self.child(self.role))?.is_some() {}
        Ok(())
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut fields: A) -> Result<(), A::Error> {
        if self.role == Role::Content {
            self.add_tokens(OBJECT_TOKENS);
        }
        while let Some(role) = fields.next_key_seed(FieldName(self.child(self.role)))? {
            fields.next_value_seed(self.child(role))?;
        }
        Ok(())
    }
}

/// Reads a field's name, and gives its value's role.
struct FieldName<'a>(Walker<'a>);

impl<'de> DeserializeSeed<'de> for FieldName<'_> {
    type Value = Role;

    fn deserialize<D: Deserializer<'de>>(self, name: D) -> Result<Role, D::Error> {
        name.deserialize_str(self)
    }
}

impl Visitor<'_> for FieldName<'_> {
    type Value = Role;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a field's name")
    }

    fn visit_str<E>(mut self, name: &str) -> Result<Role, E> {
        if self.0.role == Role::Schema {
            self.0.add_quarters((self.0.count)(name));
        }
        Ok(self.0.role.of_field(name))
    }
}
