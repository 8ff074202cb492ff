bert ClassificationAndRegression:
  close: {extracted: 16.836392255751925, gradients with dropout: -7.752067205304217, logits: 0.0711016175320825,
    weights: -2.555499220347087}
  exact:
    counts: [4275, 58016, 8435, 58624, 874, 9912, 3994, 10272]
    names: 1f751b99c278
bert MaskedLM:
  close: {extracted: 20.429311627197347, gradients with dropout: 2.022520467587556, logits: -16.156941633078603,
    weights: -3.5588135761614517}
  exact:
    counts: [4314, 58016, 8474, 74816, 917, 9912, 4037, 21840]
    names: 9a4e7bf5f2ad
bert QuestionAnswering:
  close: {extracted: 18.47449461138883, gradients with dropout: -0.2049616099299134, logits: 0.7014974659460511,
    weights: -2.817394365724726}
  exact:
    counts: [3986, 58016, 8146, 58464, 705, 9912, 3825, 10248]
    names: 1cdc4c93b229
bert SequenceClassification:
  close: {extracted: 17.266944139612935, gradients with dropout: 0.34493486968561626, logits: 0.21468831746389494,
    weights: -1.9119255850888877}
  exact:
    counts: [4258, 58016, 8418, 58592, 861, 9912, 3981, 10248]
    names: 9c045ab79b9c
bloom CausalLM:
  close: {extracted: 19.876706822930196, gradients with dropout: -0.8297528741210265, logits: 1.8264796831495556,
    weights: -6.358136157817981}
  exact:
    counts: [6624, 94080, 10752, 151872, 703, 10080, 3799, 53424]
    generated:
    - [5, 9, 6, 7, 8, 11, 2, 220, 220, 220, 220, 220, 220]
    - [12, 4, 2, 1, 1, 1, 1, 220, 220, 220, 220, 220, 220]
    names: a5b6ee022a07
bloom ClassificationAndRegression:
  close: {extracted: 18.719483182916846, gradients with dropout: -5.054025083905634, logits: -0.1185193969323422,
    weights: -6.275848005421249}
  exact:
    counts: [6673, 94080, 10801, 94176, 740, 10080, 3836, 10152]
    names: 99c843ac38a0
bloom QuestionAnswering:
  close: {extracted: 18.578673044588065, gradients with dropout: 0.14530842971689734, logits: 0.4471990621982066,
    weights: -4.0750677281376655}
  exact:
    counts: [6658, 94080, 10786, 94528, 729, 10080, 3825, 10416]
    names: f30d5d85e644
bloom SequenceClassification:
  close: {extracted: 18.564294755958496, gradients with dropout: 0.6424093112212077, logits: -0.30536507102796245,
    weights: -5.118168458621497}
  exact:
    counts: [6656, 94080, 10784, 94144, 727, 10080, 3823, 10128]
    names: dd0742d62d76
distilbert ClassificationAndRegression:
  close: {extracted: 9.534237189997416, gradients with dropout: -3.9213306852907386, logits: -0.16057167848768805,
    weights: 0.7254312435763333}
  exact:
    counts: [4275, 58016, 8403, 58624, 874, 9912, 3970, 10272]
    names: 3a680b8ea12f
distilbert MaskedLM:
  close: {extracted: 9.91988344072443, gradients with dropout: -2.9881779935539585, logits: -4.971940739181818,
    weights: -1.6208454168189432}
  exact:
    counts: [4314, 58016, 8442, 74816, 917, 9912, 4013, 21840]
    names: 5a107dd87855
distilbert QuestionAnswering:
  close: {extracted: 9.684665245374536, gradients with dropout: -2.0967212620162243, logits: -2.357956000592112,
    weights: 0.6630478271886356}
  exact:
    counts: [3986, 58016, 8114, 58464, 705, 9912, 3801, 10248]
    names: 3764daf2672c
distilbert SequenceClassification:
  close: {extracted: 9.557772802675343, gradients with dropout: 1.988270519261524, logits: -0.08212895603925971,
    weights: 2.1839571796218893}
  exact:
    counts: [4258, 58016, 8386, 58592, 861, 9912, 3957, 10248]
    names: 8d22751cd652
gpt2 CausalLM:
  close: {extracted: 41.59882942951421, gradients with dropout: -6.2334736463994975, logits: -2.2991115732452236,
    weights: -9.847613738452162}
  exact:
    counts: [6592, 93856, 13920, 151648, 679, 9912, 6175, 53256]
    generated:
    - [5, 9, 6, 7, 8, 11, 2, 92, 92, 92, 92, 92, 92]
    - [12, 4, 2, 1, 1, 1, 1, 226, 226, 226, 152, 152, 152]
    names: 8345ba35777c
gpt2 ClassificationAndRegression:
  close: {extracted: 43.54416569834285, gradients with dropout: 23.747203492880992, logits: -0.35114311405221366,
    weights: -8.443234322951717}
  exact:
    counts: [6641, 93856, 13969, 93952, 716, 9912, 6212, 9984]
    names: 6249fdb97eca
gpt2 QuestionAnswering:
  close: {extracted: 42.35624234683179, gradients with dropout: -0.048306034133561715, logits: -0.8124587542627587,
    weights: -9.468840614485504}
  exact:
    counts: [6626, 93856, 13954, 94304, 705, 9912, 6201, 10248]
    names: 3ce9d381113a
gpt2 SequenceClassification:
  close: {extracted: 42.60728549622812, gradients with dropout: -2.0866173445719456, logits: -0.7689830322245945,
    weights: -11.521353374196767}
  exact:
    counts: [6624, 93856, 13952, 93920, 703, 9912, 6199, 9960]
    names: 0048acdda4c5
gpt_neo CausalLM:
  close: {extracted: 49.27260757346893, gradients with dropout: 0.060034710465136865, logits: 17.583670824831657,
    weights: -0.2812249156899749}
  exact:
    counts: [3856, 58016, 11184, 115808, 655, 9912, 6151, 53256]
    generated:
    - [5, 9, 6, 7, 8, 11, 2, 33, 33, 33, 33, 21, 21]
    - [12, 4, 2, 1, 1, 1, 1, 152, 152, 152, 152, 152, 152]
    names: 8fb5bc72cf50
gpt_neo ClassificationAndRegression:
  close: {extracted: 49.365746716462894, gradients with dropout: 13.857201672150836, logits: 1.8437888974199055,
    weights: 0.9663376495760072}
  exact:
    counts: [3905, 58016, 11233, 58112, 692, 9912, 6188, 9984]
    names: 675849f37f2f
gpt_neo QuestionAnswering:
  close: {extracted: 49.48830141632643, gradients with dropout: 4.479549562616963, logits: 3.9691356283753487,
    weights: -0.607857784389964}
  exact:
    counts: [3890, 58016, 11218, 58464, 681, 9912, 6177, 10248]
    names: 5670c3ccfbba
gpt_neo SequenceClassification:
  close: {extracted: 49.315794378143266, gradients with dropout: -2.856308142900657, logits: 1.3741171296682428,
    weights: -0.4705764318474628}
  exact:
    counts: [3888, 58016, 11216, 58080, 679, 9912, 6175, 9960]
    names: 61d6ae324a35
hat narrow:
  close: {extracted: -5.838997320600832, gradients with dropout: -0.22008605161929004, logits: -9.39236015256797,
    weights: -12.694629243934951}
  exact:
    counts: [13624, 200424, 15064, 205464, 4116, 74536, 5196, 79576]
    generated:
    - [2, 28, 4, 17, 17, 17, 2]
    - [2, 28, 4, 17, 17, 17, 2]
    names: 6a403a897e71
hat post-norm:
  close: {extracted: -4.941324585182562, gradients with dropout: 0.3012624209067856, logits: -10.667257868257558,
    weights: -27.000584973477686}
  exact:
    counts: [18064, 260736, 20224, 270816, 4116, 74536, 5196, 79576]
    generated:
    - [2, 14, 16, 4, 2, 1, 1]
    - [2, 6, 23, 25, 15, 25, 2]
    names: 441e51948f60
hat pre-norm:
  close: {extracted: -1.6434226329291186, gradients with dropout: -0.4055725520228006, logits: 0.9442131453365525,
    weights: -16.3932352413625}
  exact:
    counts: [18160, 260736, 18880, 270816, 4164, 74536, 4524, 79576]
    generated:
    - [2, 14, 14, 14, 14, 14, 2]
    - [2, 12, 14, 14, 14, 14, 2]
    names: cbc02215da69
mpnet ClassificationAndRegression:
  close: {extracted: 35.172541543437745, gradients with dropout: -9.692868161200561, logits: -0.3981025139143799,
    weights: 3.4135303265089707}
  exact:
    counts: [4275, 58016, 11715, 58624, 874, 9912, 6438, 10272]
    names: 68a3e4986567
mpnet MaskedLM:
  close: {extracted: 37.90120289873423, gradients with dropout: 0.1573463472356416, logits: -14.734301731887117,
    weights: 5.048701202856273}
  exact:
    counts: [4517, 58016, 11957, 120288, 1120, 9912, 6684, 55944]
    names: edbe4e3a9af5
mpnet QuestionAnswering:
  close: {extracted: 35.08060474147981, gradients with dropout: 0.39842248534188984, logits: -2.09573341350323,
    weights: 3.351088255882568}
  exact:
    counts: [3986, 58016, 11426, 58464, 705, 9912, 6269, 10248]
    names: 4cc710744c2a
mpnet SequenceClassification:
  close: {extracted: 35.2279968186843, gradients with dropout: -6.756000898440156, logits: 0.16629379434928093,
    weights: 3.753112068969171}
  exact:
    counts: [4258, 58016, 11698, 58592, 861, 9912, 6425, 10248]
    names: 87a512a66164
roberta ClassificationAndRegression:
  close: {extracted: 41.95649595684134, gradients with dropout: 7.040707227251522, logits: 0.23278730054489388,
    weights: -0.486914983236787}
  exact:
    counts: [4275, 58016, 11683, 58624, 874, 9912, 6430, 10272]
    names: 5c5d5dad3187
roberta MaskedLM:
  close: {extracted: 41.81996537735615, gradients with dropout: -0.27195580956165655, logits: -7.513013498612679,
    weights: 1.8207316888361902}
  exact:
    counts: [4517, 58016, 11925, 120288, 1120, 9912, 6676, 55944]
    names: 40e868a5db22
roberta QuestionAnswering:
  close: {extracted: 42.3132115387378, gradients with dropout: 0.5921082625942302, logits: -2.618552953989319,
    weights: 0.11594626208798425}
  exact:
    counts: [3986, 58016, 11394, 58464, 705, 9912, 6261, 10248]
    names: 84a97ac7cafc
roberta SequenceClassification:
  close: {extracted: 42.214606423008, gradients with dropout: -0.4689115235122416, logits: 0.21059607811122544,
    weights: 0.3060447690385477}
  exact:
    counts: [4258, 58016, 11666, 58592, 861, 9912, 6417, 10248]
    names: 660f3ca16369
