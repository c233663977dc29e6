//! A small code agent for any OpenAI-compatible endpoint.
//!
//! ```sh
//! export OPENAI_API_KEY=... OPENAI_MODEL=...    # and OPENAI_BASE_URL, for another provider
//! cargo run --example code_agent -- examples/agent.toml "What is the 100th prime?"
//! ```

use std::env;

use pinfold::{Config, Error, Overrides, SandboxBuilder, Tool};
use serde_json::{Value as Json, json};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

const MAX_STEPS: usize = 10;
const INSTRUCTIONS: &str = "Solve the task in steps. Answer with one ```python block at a time, \
    and you will see what it printed. Variables persist. You can call word_count(text). \
    When you know the answer, call final_answer(answer).";

#[tokio::main]
async fn main() -> Result<()> {
    let [_, config, task] = &env::args().collect::<Vec<_>>()[..] else {
        return Err("usage: code_agent CONFIG TASK".into());
    };
    let word_count = Tool::new(|call| {
        let (text,): (String,) = call.parse(&["text"])?;
        Ok(text.split_whitespace().count().into())
    });
    let config = Config::load(Some(config.as_ref()), Overrides::new())?;
    let mut sandbox = SandboxBuilder::new(config).tool("word_count", word_count).start().await?;

    let mut chat = Chat::new();
    let mut prompt = task.clone();
    for step in 1..=MAX_STEPS {
        let reply = chat.say(&prompt).await?;
        let Some(code) = code_block(&reply) else {
            prompt = "Answer with one ```python block.".into();
            continue;
        };
        prompt = match sandbox.run(code).await {
            Ok(done) if done.is_final_answer => {
                let (backend, input, output) =
                    (sandbox.backend(), chat.input_tokens, chat.output_tokens);
                // As a `repr`, since the sandbox's text could hold terminal escapes.
                println!("Answer: {}", done.output.repr());
                println!("{step} steps on {backend}, {input} input and {output} output tokens");
                return Ok(());
            }
            Ok(done) => format!("Logs:\n{}\nValue:\n{:.4000}", done.logs, done.output.repr()),
            Err(Error::Interpreter(error)) => format!("Logs:\n{}\nError:\n{error}", error.logs),
            Err(error) => return Err(error.into()),
        };
    }
    Err(format!("no answer after {MAX_STEPS} steps").into())
}

fn code_block(reply: &str) -> Option<&str> {
    let (_language, rest) = reply.split_once("```")?.1.split_once('\n')?;
    rest.split("\n```").next()
}

struct Chat {
    client: reqwest::Client,
    messages: Vec<Json>,
    input_tokens: u64,
    output_tokens: u64,
}

impl Chat {
    fn new() -> Self {
        let messages = vec![json!({"role": "system", "content": INSTRUCTIONS})];
        Self { client: reqwest::Client::new(), messages, input_tokens: 0, output_tokens: 0 }
    }

    async fn say(&mut self, text: &str) -> Result<String> {
        let base =
            env::var("OPENAI_BASE_URL").unwrap_or_else(|_| "https://api.openai.com/v1".into());
        let model = env::var("OPENAI_MODEL").map_err(|_| "set OPENAI_MODEL")?;
        self.messages.push(json!({"role": "user", "content": text}));

        let request = self.client.post(format!("{}/chat/completions", base.trim_end_matches('/')));
        let request = request.bearer_auth(env::var("OPENAI_API_KEY").unwrap_or_default());
        let response =
            request.json(&json!({"model": model, "messages": self.messages})).send().await?;
        let response: Json = response.error_for_status()?.json().await?;

        self.input_tokens += response["usage"]["prompt_tokens"].as_u64().unwrap_or_default();
        self.output_tokens += response["usage"]["completion_tokens"].as_u64().unwrap_or_default();
        let reply =
            response["choices"][0]["message"]["content"].as_str().ok_or("the reply has no text")?;
        self.messages.push(json!({"role": "assistant", "content": reply}));
        Ok(reply.into())
    }
}
