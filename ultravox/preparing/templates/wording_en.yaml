# English for the rows that are more than a plain order, or no order at all. docs/commands.md explains each section.
# A language model wrote all of it. A sentence that matches one of the user's own templates is never used.

talk:
  # Requests that are meant for another assistant. Many begin as orders do.
  - "(set|make|create|schedule|add|put in|book) (a|an|my) (meeting|appointment|event|reminder|reservation|call) [with <person>] [<when>]"
  - "(set|create|change|cancel|stop|delete|turn off|turn on|snooze) (an|the|my) [morning|<clock>] alarm [for <clock>|<when>]"
  - "(wake me [up]|get me up|ping me|alert me) (at <clock>|<when>)"
  - "remind (me|<person>) (to <chore>|about <event>|of <event>) [<when>|at <clock>]"
  - "(add|put|mark|enter|save) <event> (to|on|in) (my|the) (calendar|diary|schedule|agenda) [<when>]"
  - "(cancel|delete|remove|clear|move|change|postpone|erase) (<event>|all my (events|meetings|plans)|the next (event|appointment)) [<when>|from my calendar]"
  - "(what's|what is|is there anything|do I have anything|show me what is) (on my (calendar|schedule|agenda)|planned|happening|going on) [<when>|in <place>]"
  - "(when|where|what time|how long) is <event>"
  - "(send|write|compose|draft|start|forward) (a|an|a new|this) (email|message|text|note|reply) to <person> [(saying|that|to say) <remark>|about <event>]"
  - "(email|text|message|tell|answer|reply to|ask) <person> [that] <remark>"
  - "(check|open|read|refresh|show|clear) [me] (my|the) [new|latest|unread] (email|emails|inbox|mail|messages|notifications|voicemail) [from <person>]"
  - "(did I get|have I got|are there|do I have|any) [any] [new] (emails|mail|messages|calls|reminders|alarms|updates) [from <person>|<when>]"
  - "(call|phone|ring|dial|find the number of|look up the address of) <person> [<when>]"
  - "(add|save|put) (<person>|this number|a new address|this email) (to|in) my (contacts|address book|favourites)"
  - "(post|tweet|share|upload|publish) (this [photo|video]|a complaint about the {noun}|that <remark>|my status) [on <site>|to <site>]"
  - "(open|start|launch|close|check|update|install|switch to|bring up|go to) (<site>|the <app> [app]|my <app>)"
  - "(play|start|put on|resume|queue|shuffle|turn on|I want to hear|let's listen to) <media> [again|next|<when>]"
  - "(play|start|open|let's play) [a game of] (chess|cards|poker|trivia|a quiz|solitaire|twenty questions|a game) [with me]"
  - "(skip|repeat|save|rate|like|rewind|who sings|what is) this (song|track|episode|chapter|album|tune) [for later|five stars]"
  - "(tune in to|change to|switch to|find|turn to) (a <genre> station|channel {1..99:n}|the next (station|episode|podcast)|{87..108:n} FM)"
  - "(what's|what is|how's|how is|tell me|give me|check) the (weather|forecast|temperature outside|humidity|wind speed|traffic) [like] [in <place>] [<when>]"
  - "(will it|is it going to|does it|should it) (rain|snow|freeze|be (hot|cold|sunny|windy|warm|above {10..90:n} degrees)) [in <place>] [<when>]"
  - "(do I need|should I (take|bring|wear)) (an umbrella|a coat|a jacket|boots|sunscreen|gloves) [<when>]"
  - "(what's|what is|read me|give me|tell me|show me|get) the [latest] (news|headlines|score|results|story|updates) [(on|about|from) (<topic>|<place>)]"
  - "(what (time|day|date|year) is it|what's the (time|date)|tell me the (time|date)) [in <place>|now|<when>]"
  - "(convert|change|turn) {1..500:n} (dollars|euros|miles|pounds|ounces|cups|degrees|hours|minutes) (to|into) (yen|kilometres|grams|litres|celsius|seconds|pesos)"
  - "(what's|what is|calculate|how much is|work out) {1..200:n} (plus|minus|times|divided by|percent of) {1..200:m}"
  - "how many (minutes|hours|seconds|days|ounces|calories|people|miles) (are [there] in (a {noun}|a week|<place>)|until <event>|to <place>)"
  - "(book|get|call|order|find|reserve) [me] a (taxi|cab|ride|train ticket|flight|table|hotel room|seat) [to <place>|for {2..8:n}] [<when>|at <clock>]"
  - "(when|what time) (is|does) the (next|last|first) (train|bus|ferry|flight) [to <place>] [leave]"
  - "(how do I get|give me directions|navigate|how far is it|what's the fastest way|take me) to (<place>|the nearest <shop>|work)"
  - "(find|recommend|suggest|show me|is there|look for|where is) a [good|cheap|nice] (<shop>|movie|book|concert|recipe) [near me|nearby|in <place>|for <when>]"
  - "(order|get me|I'd like to order|deliver|buy) (a|some|two|a large) <food> [from the <shop>] [for (dinner|delivery|pickup)]"
  - "(is|does|when does|what time does) the <shop> (open|close|deliver|do takeaway|still open) [<when>]"
  - "(where is|track|what happened to|when will I get|cancel) my (order|parcel|delivery|takeout|refund|subscription)"
  - "(how (do I|do you|to|long do I|should I)|what's the best way to|teach me to) (make|cook|bake|boil|roast|store|freeze) <food>"
  - "(what can I use instead of|what goes well with|find a recipe for|what is in|what temperature is best for) <food>"
  - "(what's|what is|what do I have|read out what is|how many things are|is <food>) on (my|the) [shopping|grocery|to do|packing] list"
  - "(create|make|start|delete|clear|open|show me|read|print|rename) (a new|my|the) [grocery|to do|wish|guest|reading] (list|lists|playlist|note|document)"
  - "(remove|take|delete|cross|drop) (<food>|the {noun}) (from|off) (my|the) list"
  - "(add|put|save) (this song|<media>) (to|on|in) my (playlist|queue|library|favourites)"
  - "(how (is|are)|what's the price of|check|buy|sell) (the market|my (shares|stocks|savings)|gold|oil|the (dollar|euro)) [doing] [<when>]"
  # Questions of fact.
  - "(who|what) (is|was|are|were) (<topic>|<person>|the (president|capital|population|author|inventor|history) of (<place>|the {noun}))"
  - "(what is a|define|what does it mean to be a|how do you spell|describe a|what's another word for|look up|search for|translate) {noun}"
  - "(tell me|I want to know|what do you know|explain something|find out|give me a fact) about (<topic>|<place>|the {noun})"
  - "how (tall|old|big|far|deep|heavy|long|bright|loud|hot|expensive) is (<place>|the (moon|sun|ocean)|a {noun}|<person>)"
  - "(why|how|when|where) (do|does|did|can|would) (a {noun}|people|birds|the {noun}|<person>) (work|sleep|start|stop|change|turn|move|live|come from|break)"
  - "(is|are|was|does|can) (a {noun}|<topic>|<place>|<food>) (safe|real|good for you|bigger than a {noun}|worth it|still popular|dangerous)"
  - "(who won|when is|what channel shows|how did we do in) the (game|match|race|election|final) [<when>|last night]"
  # Small talk, and talk among other people.
  - "(hello|hi|hey|good (morning|evening|night|afternoon)|goodbye|bye|see you) [there|everyone|<person>] [how are you]"
  - "[okay|oh|great|no] (thanks|thank you [very much]|that's all|that's it|perfect|never mind|nothing|forget it|sorry|well done)"
  - "(yes|no|yeah|nope|okay|sure|maybe|right|what|really|wait|hmm|uh huh|oh no|wow|you|so|and|please|again|go on|come on|hold on)"
  - "(tell me|do you know|I want to hear|give me|make up) (a|another|a good) (joke|story|riddle|poem|secret) [about a {noun}]"
  - "(who|what|how|where|how old) are you [doing|today|from]"
  - "(do|can|will|would) you (like|love|hate|know|see|remember|understand|help) (me|<topic>|<food>|<person>|that)"
  - "[well|you know|honestly|by the way|and then|he said] <remark> [and|but|because|so] [<remark>]"
  - "<remark>"
  - "<remark> <when>"
  - "<person> (said|thinks|told me|wants to know if|asked whether|forgot) <remark>"
  - "(I|we|you|they) (should|have to|need to|want to|forgot to|can't|might) <chore> [<when>]"
  - "(<chore>|don't forget to <chore>|did you <chore>) [<when>]"
  - "(where (is|did you put)|have you seen|pass me|hand me|bring me|give me|who took|look at|pick up|put down|mind) (the|my|that|your) {noun}"
  - "(I|we|she|he) (bought|lost|found|sold|fixed|broke|like|love|need|ordered|painted) (a new|the|my|an old|that) {noun} [<when>|for {5..200:n} dollars]"
  - "(the|my|that|our) {noun} (is|was|looks|seems) [really|too|not|so] (old|new|nice|broken|heavy|dirty|missing|on the table|off the shelf|expensive)"
  - "(it|that|the trip|the film|dinner) (took|takes|lasts|will be ready in|starts in|was) [about|only] {1..90:n} (minutes|hours|seconds)"
  - "(I'll be (there|back|home)|see you|we leave|the bus comes|give me a shout) in {1..60:n} (minutes|hours)"
  - "(it's|it was|my battery is at|prices rose|I'm|we scored) [about|nearly] {1..100:n} (percent|degrees|points) [outside|sure|<when>]"
  - "turn (left|right|around|back|the page|it over|in your homework|down the offer|up on time|to page {1..300:n}) [at the <shop>|here|now]"
  - "(set the table|make the bed|open your book|close your eyes|lock it in|switch seats|change your shirt|stop that|start over|light a candle|raise your hand|shut up|add it up|put it away|bring it on|lower your voice|cancel that|make up your mind) [now|<person>]"
  - "[the|a|my] {noun} [and the {noun}|{noun}]"
  # What would follow up an order, where there was none.
  - "(and|also|now|what about|same for) (that one|the other one|this|those) [too|as well]"

near_miss:
  # Negations.
  - "(do not|don't) {order}"
  - "(do not|don't) [ever] {order} [yet|now|again|tonight]"
  - "[no|wait|whatever you do|please] (don't|do not|never) {order}"
  - "(never|no need to|you don't have to|you shouldn't|you must not|there is no reason to|better not|let's not|try not to) {order}"
  - "(I|we) (don't|do not|didn't|never) (want [you] to|need [you] to|ask you to|say|mean to) {order}"
  - "(I told you not to|I'd rather you didn't|nobody should|remember not to|I can't|I won't|it won't) {order}"
  - "{order} (no wait|actually no|never mind|forget it|no don't|is what I would say)"
  - "(stop|quit|avoid|no more|without) {doing}"
  # Reports.
  - "(I|we|she|he|they|someone|<person>) [already|just|never] {done} [<past>]"
  - "(I|we|she|he|somebody|<person>) [have|has|had] [already] {done} [<past>|myself]"
  - "(I'm|we're|she is|he was|they keep|I was|thanks for|I hate|I'm thinking about|sorry for) {doing}"
  - "(I|we|they) (forgot to|always|usually|sometimes|used to|tried to|will|might|am going to|was about to) {order} [myself|later|at night]"
  - "(<person>|she|he) (said to|wants to|likes to|asked me to|is going to|told him to|will) {order}"
  - "{most} (is|are|was|were|has been|is still|is already|is not|isn't|went|stayed) {last}"
  - "[I think|it looks like|I see that] {most} (is|are|was|were) {last} [again|already|<past>]"
  - "[the|my|our] {value} [<gear>] (is|are|was|were|seems|isn't|has been) [still|already|too|very|really] <state> [again|today|<past>]"
  - "(I|we|<person>) (like|love|bought|cleaned|moved|left|hate|need a new|painted|was in|can't find) [the|my] {value} [<gear>] [<past>]"
  # Questions.
  - "(is|are) {rest}"
  - "(is|are|was|were) [all|any|any of] {rest} [right now|already|yet]"
  - "(why (is|are)|who left|did I leave|since when is|check (if|whether)|tell me (if|whether)|I wonder if|do you know if) {rest}"
  - "(is|are|was|were) [the|my|all the|any|all] {value} [<gear>] [still] <state>"
  - "(check (if|whether)|tell me (if|whether)|do you know (if|whether)|I wonder if) [the|my] {value} [<gear>] (is|are) <state>"
  - "(did|didn't|why did|when did|why would|why won't) (you|I|we|anyone|<person>) {order}"
  - "(who|have you|has anyone|have I|what) {done}"
  - "(how do I|how do you|how can I|should I|when should I|do I have to|is it safe to|what happens if I|who can|what does it cost to) {order}"
  - "(what|which|how many|how much|where|whose) [<gear>] (is|are) (<state> in|in|on|near) [the] {value}"
  - "(what is|what's|how is|where is|how old is|how much is|who makes|tell me about|what colour is|how bright is|how loud is) [the|my] {value} [<gear>] [set to|at|like]"
  - "(what is|what's|what was|tell me) {most}"
  # Other things to do with the same objects.
  - "(clean|fix|paint|buy|sell|replace|move|find|rename|dust|photograph|tidy|measure|go to|leave|search for|review) [the|a|my] {value} [<gear>] [<when>]"
  - "(leave|keep) {rest}"
  - "(remind me to|remind <person> to|tell <person> to|write down that I should|ask <person> to) {order} [<when>]"

aside:
  - "(hey|hi|okay|ok|um|uh|so|well|oh|alright|right|now|and|yes|hello|excuse me|listen) {order}"
  - "(go ahead and|just|kindly|I need you to|I want you to|I'd like you to|will you|let's|can we|could you just|would you please|time to) {order}"
  - "{order} (now|right now|right away|thanks|thank you|if you can|will you|okay|again)"
  - "[hey|okay] (can you|could you|would you) [please] {order} [please|for me|thanks]"

two:
  - "{first} and {second}"
  - "{first} and {second}"
  - "{first}, and {second}"
  - "{first}(,| and) then {second}"
  - "{first} (and also|and after that|also|and please|plus) {second}"
  - "[first] {first} and {second} [too|as well]"

both:
  - "{first} and [the] {second}"

follow_up:
  - "(and|also|now) [the] {value} [too|as well]"
  - "[do the] same (for|with) [the] {value}"
  - "[the] {value} (too|as well)"

correction:
  - "[no|actually|sorry] (make that|make it|I meant|change that to) {value} [instead]"

verbs:
  activate: [activated, activating]
  add: [added, adding]
  adjust: [adjusted, adjusting]
  book: [booked, booking]
  brew: [brewed, brewing]
  brighten: [brightened, brightening]
  bring: [brought, bringing]
  call: [called, calling]
  cancel: [cancelled, cancelling]
  change: [changed, changing]
  close: [closed, closing]
  create: [created, creating]
  deactivate: [deactivated, deactivating]
  decrease: [decreased, decreasing]
  delete: [deleted, deleting]
  dim: [dimmed, dimming]
  disable: [disabled, disabling]
  enable: [enabled, enabling]
  get: [got, getting]
  give: [gave, giving]
  illuminate: [illuminated, illuminating]
  increase: [increased, increasing]
  lift: [lifted, lifting]
  lock: [locked, locking]
  lower: [lowered, lowering]
  make: [made, making]
  move: [moved, moving]
  mute: [muted, muting]
  open: [opened, opening]
  order: [ordered, ordering]
  pause: [paused, pausing]
  play: [played, playing]
  put: [put, putting]
  raise: [raised, raising]
  remove: [removed, removing]
  resume: [resumed, resuming]
  run: [ran, running]
  send: [sent, sending]
  set: [set, setting]
  show: [showed, showing]
  shut: [shut, shutting]
  skip: [skipped, skipping]
  start: [started, starting]
  stop: [stopped, stopping]
  switch: [switched, switching]
  take: [took, taking]
  turn: [turned, turning]
  unlock: [unlocked, unlocking]

# A made-up name is a noun, or a modifier and a noun.
modifiers:
  - "(amber|attic|baby|back|balcony|bar|basement|bench|big|bookcase|brass|cabin|cedar|cellar|corner|craft|crystal|deck|den|desk|dining|driveway|east|electric|entry|family|fancy|fence|fresh|frozen|game)"
  - "(garden|glass|grandma's|guest|hall|hanging|harbour|island|kids|landing|laundry|left|library|little|loft|lower|main|maple|master|middle|mini|mirror|music|night|north|nursery|oak|old|outdoor|pantry)"
  - "(paper|patio|piano|pond|pool|porch|portable|quiet|reading|rear|right|roof|round|salt|second|shed|shelf|side|sink|small|smart|sofa|south|spare|stair|studio|sweet|table|tall|tower|upper|wall|west|wild|window|winter|work|yard)"

nouns:
  - "(amplifier|aquarium|beacon|blanket|blender|boiler|bulb|camera|candle|chandelier|charger|chime|clock|computer|console|cooker|cooler|dehumidifier|diffuser|dishwasher|display|dryer|extractor|fireplace|fountain|freezer|fridge|grill|grinder|hatch)"
  - "(heater|hob|hub|iron|jukebox|kettle|lantern|laptop|machine|microwave|mixer|monitor|motor|outlet|oven|panel|pendant|plug|printer|projector|pump|purifier|radiator|radio|receiver|router|sauna|scanner|sconce|screen)"
  - "(sign|socket|soundbar|speaker|spotlight|sprinkler|stereo|stove|strip|subwoofer|tablet|tank|toaster|torch|treadmill|tree|turntable|vent|warmer|washer|alcove|annex|conservatory|foyer|gym|lobby|parlour|terrace|veranda|workshop)"
  - "(almonds|apples|bacon|beans|biscuits|broccoli|butter|carrots|cereal|chicken|cookies|flour|garlic|grapes|honey|jam|juice|lemons|lettuce|napkins|noodles|oats|onions|peppers|potatoes|salmon|shampoo|soup|spinach|sponges|tomatoes|vinegar|yogurt)"
  - "(anchor|basket|bicycle|bottle|bridge|bucket|camel|castle|comet|dolphin|engine|falcon|guitar|hammer|homework|jacket|ladder|meadow|nap|orchid|pebble|pillow|rocket|saddle|ticket|tiger|violin|volcano|wallet|whistle|yoga|zebra)"

expansion_rules:
  person: "(mom|dad|my (sister|brother|boss|wife|husband|friend|doctor|neighbour|son|daughter)|the (dentist|plumber|team)|Anna|Ben|Carlos|Dana|Emily|Frank|Grace|Hassan|Julia|Kevin|Maria|Noah|Priya|Tom)"
  when: "(today|tomorrow [morning|evening]|tonight|this (morning|afternoon|evening|week|weekend)|next (week|month|<day>)|on <day>|every <day>|later|on [the] {1..28:n} of (March|June|October))"
  past: "(yesterday|earlier|last night|this morning|an hour ago|before I left|on <day>|all day|last week|by mistake)"
  day: "(Monday|Tuesday|Wednesday|Thursday|Friday|Saturday|Sunday)"
  clock: "({1..12:n} (am|pm|a.m.|p.m.|o'clock)|{1..12:n}:(15|30|45)|noon|half past {1..12:n})"
  place: "(London|Paris|Tokyo|Chicago|Boston|Sydney|Berlin|Texas|Canada|India|Brazil|Egypt|New York|the (airport|station|beach|city centre)|my (area|town))"
  event: "(my (next meeting|dentist appointment|flight|birthday|exam|interview)|the (party|concert|wedding|conference|team meeting|school play)|(lunch|dinner|a meeting) with <person>|football practice)"
  chore: "(pay the (rent|bills)|call <person>|walk the dog|feed the cat|buy <food>|water the plants|take (my pills|out the rubbish)|pick up the kids|do the dishes|go to the <shop>|finish the report|wash the car|get some sleep)"
  remark: "(I'm running late|I'll be home soon|the meeting is (off|on|cancelled)|I had a (long|great|bad) day|it's a lovely day|I'm (tired|hungry|bored|happy|not sure)|dinner is ready|that was funny|I don't know|we ran out of time|she is on her way|he took the day off|the service was terrible|that sounds good|the kids are asleep|I can't believe it|it doesn't matter|they moved to <place>|the show was sold out|nobody was there|I love <food>|we will talk about it)"
  topic: "(politics|football|the economy|climate change|dinosaurs|black holes|Shakespeare|the Romans|electric cars|technology|the election|basketball|Einstein|movies|gardening|the speed of light|music history)"
  food: "(pizza|pasta|rice|pancakes|sushi|a steak|chicken curry|eggs|bread|tacos|a cake|salad|burgers|fish|tea|cheese|{noun})"
  shop: "(restaurant|pharmacy|bakery|supermarket|bank|cafe|cinema|petrol station|post office|museum|pub|book shop)"
  site: "(Facebook|Twitter|Instagram|YouTube|my blog|the website)"
  app: "(calendar|camera|browser|maps|calculator|photos|settings|notes|podcast|banking)"
  genre: "(jazz|rock|pop|classical|country|hip hop|folk|dance|news|sports)"
  media: "(some [<genre>] music|some <genre>|my [<genre>|workout|favourite] (playlist|songs)|the (next|latest|last) (episode|song|podcast|chapter)|my audiobook|a podcast about <topic>|a <genre> station|something by <person>)"
  gear: "(light|lights|lights|lamp|fan|door|doors|windows|timer|temperature|volume|brightness|thing|one)"
  state: "(on|off|on|off|(turned|switched) (on|off)|open|closed|shut|locked|unlocked|running|working|broken|ready|done|bright|dark|loud|quiet|warm|cold|nice|empty|red|blue|at {1..100:n} [percent|degrees])"
