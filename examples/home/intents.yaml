# What people may say to a home assistant, in Home Assistant's form. docs/commands.md trains a model on it.
# The more ways a request is worded here, the better the model follows wordings that are not here.
language: en

intents:
  switch_lights:
    description: Turn lights on or off.
    data:
      - sentences:
          - "<before> (turn|switch|put|flip|get) ({state};<lights>) <after>"
          - "<before> (turn|switch|put) {state} (the|every|that) (light|lamp) <after>"
          - "[<aside>] (I want|I need|I'd like|can I have|could we get|let's have|we need) <lights> [turned|switched] {state} <after>"
          - "[<aside>] ([{room}] lights {state}|lights {state} <in_room>) <after>"
          - "[<aside>] <in_room> (turn|switch|put) (the (lights|lamp);{state})"
          - "[<aside>] <lights> (should be|can go|need to be|ought to come|must go) {state} <after>"
      - sentences:
          - "<before> (light up|illuminate|bring some light to) the {room} <after>"
          - "<before> (activate|enable|power up|fire up|start) <lights> <after>"
          - "(it's|it is|it's getting) [too|so|really|pitch] (dark|gloomy|black) (<in_room>|in here|outside) <after>"
          - "[<aside>] (I need|give me|we could use|let there be|I want) [some|a bit of] light [<in_room>] <after>"
          - "I (can't|cannot|can barely) see [anything|a thing] [<in_room>]"
        slots: {state: "on"}
      - sentences:
          - "<before> (kill|cut|deactivate|disable|extinguish|shut off|shut down|turn out|put out) <lights> <after>"
          - "<before> (darken the {room}|make the {room} dark|make it dark [<in_room>]) <after>"
          - "[<aside>] ([{room}] lights out|no more light [<in_room>]) <after>"
          - "[<aside>] (I don't need|we don't want|nobody needs|I'm done with) <lights> [any more|now]"
          - "(I|you|someone) left <lights> on [again]"
        slots: {state: "off"}

  set_brightness:
    description: Dim or brighten lights.
    data:
      - sentences:
          - "<before> (set|dim|brighten|turn|change|bring|put|lower|raise|adjust|take) <lights> [up|down] to <level> <after>"
          - "<before> (set|change|adjust|drop|increase) the ([{room}] brightness|brightness <in_room>|light level) to <level> <after>"
          - "<before> (dim|brighten) (the {room}|it|things) to <level> <after>"
          - "[<aside>] (I want|I'd like|can I have|let's have|keep|make) <lights> [at] <level> [brightness|bright] <after>"
          - "[<aside>] <level> (brightness|light|on the dimmer) [<in_room>|for the {room}] <after>"
          - "[{room}] (lights|brightness|dimmer) [at|to] <level> <after>"
          - "(it's too (bright|dim) [<in_room>]|<lights> (are|look) too (strong|weak)) (go to|try|make it|use) <level>"

  start_timer:
    description: Start a countdown.
    data:
      - sentences:
          - "<before> (set|start|create|make|run|put on|begin|add) (a|the|a new) (timer|countdown|alarm) (for|of|to) <duration> <after>"
          - "<before> (set|start|give me|set up) a <length> (timer|countdown|alarm) <after>"
          - "<before> (remind me|wake me [up]|tell me|alert me|call me|ring|beep|let me know|warn me) (in|after) <duration> <after>"
          - "<before> (count down|time|count|measure) [from|for] <duration> <after>"
          - "<before> (tell me|let me know|say) when <duration> (are up|have passed|are over)"
          - "[<aside>] (I need|I want|I'd like) (a timer for <duration>|a <length> timer) <after>"
          - "(timer [for] <duration>|<length> timer|<duration> on the (timer|clock)) <after>"
          - "(the (rice|eggs|tea|bread|soup|laundry)|this|it) (needs|takes|should cook for|will be done in) <duration>"
          - "in <duration> [from now] (remind me|sound the alarm|give me a shout)"

  cancel_timer:
    description: Stop the countdown.
    data:
      - sentences:
          - "<before> (cancel|stop|delete|clear|end|remove|kill|drop|abort|turn off|switch off|get rid of|forget [about]) <timer> <after>"
          - "<before> (turn|switch|shut|call) <timer> off <after>"
          - "[<aside>] (I don't need|I don't want|I no longer need|never mind|we're done with|no need for) <timer> [any more|after all]"
          - "[<aside>] <timer> (can stop|can go|isn't needed|should be cancelled) [now]"
          - "<before> (stop|quit) (counting [down]|timing|the beeping) <after>"

  set_temperature:
    description: Set the thermostat.
    data:
      - sentences:
          - "<before> (set|turn|change|put|raise|lower|adjust|bring|move) the <heating> [up|down] (to|at) {degrees} [degrees] <after>"
          - "<before> (make it|keep it at|get it to|keep the house at) {degrees} degrees [in here|inside] <after>"
          - "<before> (heat|warm|cool) (the house|the place|it|things) [up|down] to {degrees} [degrees] <after>"
          - "[<aside>] (I want|I'd like|can we have|let's have) (it at {degrees} degrees|the <heating> (at|on) {degrees}) <after>"
          - "(<heating> [to|at] {degrees} [degrees]|{degrees} degrees [on the thermostat]) <after>"
          - "(I'm|it's|we're) [too|so|a bit] (cold|hot|freezing|warm|chilly|boiling) (go to|try|make it|set it to) {degrees} [degrees]"

expansion_rules:
  lights: "(the (lights|light|lamp|lamps)|[the|my] {room} (lights|light|lamp|lighting)|the (lights|light|lamps) <in_room>)"
  in_room: "in (the|my|our) {room}"
  level: "{percent} percent"
  duration: "({minutes} minutes|{minutes} minutes|{seconds} seconds)"
  length: "({minutes} minute|{minutes} minute|{seconds} second)"
  timer: "(the|my|that|this) (timer|timer|countdown|alarm)"
  heating: "(temperature|thermostat|heat|heating|air conditioning)"
  before: "[<polite>|<polite>|<aside>]"
  after: "[please|now|for me|thanks|right away|if you can|thank you|would you|again|for a while|quickly|as usual]"
  polite: >-
    (please|can you|could you|would you|will you|go ahead and|I need you to|I'd like you to|do me a favour and|just
    |let's|try to|be so kind as to|you can|time to|how about you|why don't you|is it possible to|make sure you|help me)
  # Words that mean nothing here, so that the model learns to pass over what it does not know.
  aside: >-
    (hey|okay|um|so|well|hello there|good morning|excuse me|listen|alright|actually|by the way|one more thing|oh
    |I just got home|we have guests coming|before I forget|I'm going to read|dinner is nearly ready|sorry to bother you
    |the kids are back|it's been a long day|when you get a chance|I changed my mind|since it's Sunday|hang on
    |my hands are full|the film is starting|grandma is visiting|you know what|I was thinking|while I finish this)

lists:
  room:
    values:
      - kitchen
      - {in: (living room|living room|lounge|sitting room), out: living room}
      - bedroom
      - bathroom
      - {in: (office|office|study), out: office}
      - {in: (hallway|hall|corridor), out: hallway}
      - garage
  state:
    values: ["on", "off"]
  percent:
    range: {from: 10, to: 100, step: 10}
  minutes:
    range: {from: 2, to: 30}
  seconds:
    range: {from: 10, to: 90, step: 10}
  degrees:
    range: {from: 16, to: 26}
