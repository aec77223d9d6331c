//! The expected texts are those of `apply_chat_template` in transformers.

use chrono::NaiveDate;

use super::ChatTemplate;

fn render(source: &str) -> Result<String, minijinja::Error> {
    let now = NaiveDate::from_ymd_opt(2031, 3, 7).unwrap().and_hms_opt(9, 5, 0).unwrap();
    let tokens = [("pad_token".to_owned(), "<pad>".to_owned())];
    ChatTemplate::new(source, tokens.into())
        .render(&super::Message::opening(Some("Be <brief>"), "Größe?"), now)
}

#[test]
fn templates_render_as_in_transformers() {
    for (source, expected) in [
        (
            "{% if strftime_now is defined %}{{ strftime_now('%d %b %Y, %-H:%M') }}{% endif %}",
            "07 Mar 2031, 9:05",
        ),
        ("{% for m in messages %}{{ m.role }}{% break %}{% endfor %}", "system"),
        (
            "{% for m in messages %}{% if loop.first %}{% continue %}{% endif %}{{ m.role }}{% endfor %}",
            "user",
        ),
        ("{{ tools is none }} {{ documents is none }} {{ tools is iterable }}", "True True False"),
        ("{{ pad_token }} {{ bos_token is defined }} {{ bos_token | length }}", "<pad> False 0"),
        ("{{ 'a' is sequence }} {{ messages[0] is sequence }} {{ 1 is sequence }}", "True True False"),
        ("a\r\n{% if true %}\r\nb\rc\r\n{% endif %}\r\n", "a\nb\nc\n"),
        ("a\n  {%- generation -%} b {% endgeneration %}\nc", "ab c"),
        ("{% set x = 1 %}{% generation %}{% set x = 2 %}{{ x }}{% endgeneration %}{{ x }}", "21"),
        (
            "{# ' #}{{ '\\'}} {% generation %}' }}{% raw %}{% generation %}{% endraw %}",
            "'}} {% generation %}{% generation %}",
        ),
        ("{{ messages[0] | tojson }}", r#"{"role": "system", "content": "Be <brief>"}"#),
        (
            "{{ messages[1].content | tojson }}{{ 'ö🙂' | tojson(ensure_ascii=true) }}",
            r#""Größe?""\u00f6\ud83d\ude42""#,
        ),
        (
            "{{ {'b': [1.0, none], 'a': {}} | tojson(indent=1) }}",
            "{\n \"b\": [\n  1.0,\n  null\n ],\n \"a\": {}\n}",
        ),
        ("{{ {2: true, 1: 0} | tojson(separators=(',', ':'), sort_keys=true) }}", r#"{"1":0,"2":true}"#),
        (
            "{{ messages[1] }} {{ [\"it's\", '\\n', none] | string }}",
            r#"{'role': 'user', 'content': 'Größe?'} ["it's", '\n', None]"#,
        ),
    ] {
        assert_eq!(render(source).unwrap(), expected, "{source}");
    }
}

#[test]
fn a_template_that_fails_says_why() {
    for (source, cause) in [
        ("{{ raise_exception('no system role') }}", "no system role"),
        ("{{ missing | tojson }}", "cannot be written as JSON"),
        ("{{ strftime_now('%') }}", "not a format of dates"),
        ("{#}", "syntax error"),
    ] {
        let message = render(source).unwrap_err().to_string();
        assert!(message.contains(cause), "{message}");
    }
}
