# Public corpora by name. `for_each` repeats an entry for each value of $ID; $LANGUAGE is that language's name, and
# $SUBSET the id as the corpus spells it. Each of `tasks` makes a set named CORPUS-TASK. CORPUS alone is `bare`.

tasks:
  transcription:
    user_template: "Write down exactly what is said in $LANGUAGE, and nothing else: <|audio|>"
    assistant_template: $TRANSCRIPT
    eval_config: {metric: wer, args: {lang_id: $LANG_ID}}
  continuation:
    user_template: "Continue the following $LANGUAGE text in under 50 words: <|audio|>"
    assistant_template: "{{ continuation }}"
    eval_config: {metric: bleu, args: {lang_id: $LANG_ID}}
  bare:
    user_template: <|audio|>
    assistant_template: $TRANSCRIPT
    eval_config: {metric: wer, args: {lang_id: $LANG_ID}}

# Only a `base`, for an entry that gives its own subset and splits. These are `bare` unless they say otherwise.
repositories:
  librispeech: {path: fixie-ai/librispeech_asr, transcript_template: "{{ text_proc.format_asr_text(text) }}"}
  commonvoice: {path: fixie-ai/common_voice_17_0, transcript_template: "{{ sentence }}"}
  multilingual_librispeech: {path: fixie-ai/multilingual_librispeech, transcript_template: "{{ transcript }}"}
  indicvoices: {path: fixie-ai/IndicVoices_a, transcript_template: "{{ text }}"}
  shrutilipi: {path: fixie-ai/Shrutilipi_a, transcript_template: "{{ text }}"}
  kathbath: {path: fixie-ai/Kathbath, transcript_template: "{{ text }}"}
  fleurs: {path: google/fleurs, transcript_template: "{{ transcription }}"}
  covost2:
    path: fixie-ai/covost2
    transcript_template: "{{ sentence }}"
    user_template: "Translate the following into {{ target }}, and write nothing else: <|audio|>"
    assistant_template: "{{ translation }}"
    eval_config: {metric: bleu}

aliases:
  peoplespeech: peoplespeech-clean-transcription
  voxpopuli-en: voxpopuli-en-transcription

corpora:
  - name: librispeech-clean
    path: fixie-ai/librispeech_asr
    subset: clean
    language: en
    transcript_template: "{{ text_proc.format_asr_text(text) }}"
    splits: [{name: train.100, split: train}, {name: train.360, split: train}, validation, test]
    tasks: [transcription, continuation]
  - name: librispeech-other
    path: fixie-ai/librispeech_asr
    subset: other
    language: en
    transcript_template: "{{ text_proc.format_asr_text(text) }}"
    splits: [{name: train.500, split: train}, test]
    tasks: [transcription, continuation]
  - name: commonvoice-$ID
    for_each: language
    path: fixie-ai/common_voice_17_0
    subset: $SUBSET
    transcript_template: "{{ sentence }}"
    splits: [train, validation, test]
    tasks: [transcription, continuation]
  - name: commonvoice-musan-en
    path: fixie-ai/common_voice_17_0-musan
    subset: en
    language: en
    transcript_template: "{{ sentence }}"
    splits: [train]
    tasks: [transcription, continuation]
  - name: peoplespeech-clean
    path: fixie-ai/peoples_speech
    subset: clean
    language: en
    transcript_template: "{{ text }}"
    splits: [train, {name: test, split: validation}, test]
    tasks: [transcription, continuation]
  - name: gigaspeech-xl
    path: fixie-ai/gigaspeech
    subset: xl-empty-audio-removed
    language: en
    transcript_template: "{{ text_proc.format_asr_text(text) }}"
    splits: [train]
    tasks: [transcription, continuation]
  - name: multilingual_librispeech-nl
    path: fixie-ai/multilingual_librispeech
    subset: dutch
    language: nl
    transcript_template: "{{ transcript }}"
    splits: [train]
    tasks: [transcription, continuation]
  - name: multilingual_librispeech-pt
    path: fixie-ai/multilingual_librispeech
    subset: portuguese
    language: pt
    transcript_template: "{{ transcript }}"
    splits: [train]
    tasks: [transcription, continuation]
  - name: wenetspeech
    path: fixie-ai/wenetspeech
    subset: L_fixed
    language: zh
    transcript_template: "{{ text }}"
    splits: [train]
    tasks: [transcription, continuation]
  - name: indicvoices-hi
    path: fixie-ai/IndicVoices_a
    subset: hindi
    language: hi
    transcript_template: "{{ text }}"
    splits: [train, {name: valid, split: validation}]
    tasks: [transcription, continuation]
  - name: shrutilipi-hi
    path: fixie-ai/Shrutilipi_a
    subset: hindi
    language: hi
    transcript_template: "{{ text }}"
    splits: [train]
    tasks: [transcription, continuation]
  - name: kathbath-hi
    path: fixie-ai/Kathbath
    subset: hindi
    language: hi
    transcript_template: "{{ text }}"
    splits: [train, {name: valid, split: validation}]
    tasks: [transcription, continuation]
  - name: seamless-hi
    path: fixie-ai/SeamlessAlign
    subset: indic2en
    language: hi
    transcript_template: "{{ transcription }}"
    splits: [{name: hindi, split: train}]
    tasks: [transcription, continuation]
  - name: fleurs-$ID
    for_each: locale
    path: google/fleurs
    subset: $ID
    transcript_template: "{{ transcription }}"
    splits: [train, validation, test]
    tasks: [transcription]
  - name: covost2-$ID
    for_each: language_pair
    path: fixie-ai/covost2
    subset: $SUBSET
    transcript_template: "{{ sentence }}"
    user_template: "Translate the following $LANGUAGE into $TARGET, and write nothing else: <|audio|>"
    assistant_template: "{{ translation }}"
    eval_config: {metric: bleu, args: {lang_id: $TARGET_ID}}
    splits: [train, validation, test]

  - name: musan-noise
    path: fixie-ai/musan-segments-v2
    subset: no_speech
    user_template: <|audio|>
    assistant_template: ((noise))
    transcript_template: "Reply with exactly this text, and nothing else: ((noise))"
    eval_config: {metric: exact_match}
    splits: [train, validation, test]
  - name: musan-transcription
    base: musan-noise
    user_template: "Write down exactly what is said, and nothing else: <|audio|>"
    transcript_template: ((noise))
  - {name: musan-noise-partial-match, base: musan-noise, eval_config: {metric: partial_match}}
  - {name: musan-transcription-partial-match, base: musan-transcription, eval_config: {metric: partial_match}}

  # Sets for scoring. One that has no test split is scored on its validation split.
  - name: voicebench-openbookqa
    path: hlt-lab/voicebench
    subset: openbookqa
    user_template: <|audio|>
    transcript_template: "{{ prompt }}"
    assistant_template: "{{ reference }}"
    eval_config: {metric: multiple_choice}
    splits: [test]
  - name: voicebench-mmsu
    base: voicebench-openbookqa
    subset: mmsu
    splits:
      - {name: law, split: test}
      - {name: engineering, split: test}
      - {name: other, split: test}
      - {name: biology, split: test}
      - {name: business, split: test}
      - {name: economics, split: test}
      - {name: health, split: test}
      - {name: philosophy, split: test}
      - {name: psychology, split: test}
      - {name: history, split: test}
      - {name: chemistry, split: test}
      - {name: physics, split: test}
  - {name: voicebench-bbh, base: voicebench-openbookqa, subset: bbh, eval_config: {metric: stated_answer}}
  - name: voicebench-sd-qa
    base: voicebench-openbookqa
    subset: sd-qa
    eval_config: {metric: judge}
    splits: [{name: usa, split: test}]
  - name: bigbenchaudio
    path: fixie-ai/big_bench_audio
    user_template: <|audio|>
    transcript_template: "{{ transcript }}"
    assistant_template: "{{ official_answer }}"
    eval_config: {metric: judge}
    splits: [{name: train, split: test}]
  - name: boolq
    path: fixie-ai/boolq-audio
    user_template: "{{ passage }}\n\n<|audio|>"
    transcript_template: "{{ question }}"
    assistant_template: "{{ answer | string | capitalize }}"
    eval_config: {metric: exact_match}
    splits: [train, validation, {name: validation, split: test}]
  - name: audiobench-slue-p2-sqa5
    path: fixie-ai/slue_p2_sqa5_test
    user_template: "<|audio|>\n\n{{ instruction }}"
    assistant_template: "{{ answer }}"
    eval_config: {metric: judge}
    splits: [test]
  - {name: audiobench-public-sg-speech-qa, base: audiobench-slue-p2-sqa5, path: fixie-ai/public_sg_speech_qa_test}
  - name: audiobench-cn-college-listen-mcq
    base: audiobench-slue-p2-sqa5
    path: fixie-ai/cn_college_listen_mcq_test
    user_template: "<|audio|>\n\n{{ instruction }}\n{{ choices if choices is string else choices | join('\\n') }}"
  - {name: audiobench-dream-tts-mcq, base: audiobench-cn-college-listen-mcq, path: fixie-ai/dream_tts_mcq_test}
  - name: ami-ihm
    path: edinburghcstr/ami
    subset: ihm
    language: en
    transcript_template: "{{ text_proc.format_asr_text(text) }}"
    splits: [train, validation, test]
    tasks: [transcription]
  - name: voxpopuli-en
    path: facebook/voxpopuli
    subset: en
    language: en
    transcript_template: "{{ raw_text }}"
    splits: [train, validation, {name: validation, split: test}]
    tasks: [transcription]

subset_spellings: {sv: sv-SE, zh: zh-CN, fy: fy-NL, ga: ga-IE, hy: hy-AM, ne: ne-NP, nn: nn-NO, pa: pa-IN}

# Languages that Whisper's own table, which supplies the rest, lacks or codes differently.
language_names: {
  ab: Abkhaz, ast: Asturian, ceb: Cebuano, ckb: Central Kurdish, cmn: Chinese, cv: Chuvash, dv: Dhivehi,
  eo: Esperanto, ff: Fula, fil: Filipino, fy: Frisian, ga: Irish, ia: Interlingua, ig: Igbo, jv: Javanese,
  kab: Kabyle, kam: Kamba, kea: Kabuverdianu, kmr: Kurmanji Kurdish, ky: Kyrgyz, lg: Ganda, luo: Luo,
  mhr: Meadow Mari, nb: Norwegian, nso: Northern Sotho, ny: Nyanja, om: Oromo, or: Odia, rw: Kinyarwanda,
  ug: Uyghur, umb: Umbundu, wo: Wolof, xh: Xhosa, zu: Zulu,
}
